// Equation (2), e_ij = w . tanh(q_i + k_j). Lanes run along the attention dimension.
#pragma once

#include "chunk.h"
#include "factored_tanh.h"

namespace tae::TAE_INSTRUCTION_SET {

// Writes the scores of slots [begin, end), on the calling thread. Meanwhile it fetches their rows into the cache,
// so that the pooling which follows does not wait for memory.
struct Scorer {
  virtual void operator()(Index begin, Index end) const = 0;

  // Scores all of the chunk's slots, on as many threads as that repays.
  void in_parallel(const Batch& batch, const Chunk& chunk) const {
    const Index slots = chunk.end - chunk.begin, shares = ceil_div(slots, slots_per_share);
    const bool worth_threads = slots * chunk.topics * chunk.attention_dim >= min_parallel_terms;
    parallel_runs(worth_threads ? batch.threads : 1, shares, [&](Index from, Index to, int) {
      (*this)(chunk.begin + from * slots_per_share, min(chunk.begin + to * slots_per_share, chunk.end));
    });
  }

  static constexpr Index slots_per_share = 8;           // This keeps the tiles of `FactoredScorer` whole.
  static constexpr Index min_parallel_terms = 1 << 17;  // Fewer terms take less time than waking the other threads.
};

// Takes one tanh for each term. It serves per-topic weights, and shared ones whose factored form would be inaccurate.
template <class S, class T = Wide<S>>
struct TanhScorer final : Scorer {
  const Batch& batch;
  const Chunk& chunk;
  T* const scores;

  TanhScorer(const Batch& batch, const Chunk& chunk, T* scores) : batch(batch), chunk(chunk), scores(scores) {}

  void operator()(Index begin, Index end) const override {
    for (Index slot = begin; slot < end; ++slot) {
      if (chunk.per_topic && chunk.kept) score<true>(slot, tanh_of<S>(batch, chunk, slot));
      else score<false>(slot, keys_of<S>(chunk, slot));
      if (!chunk.per_topic && chunk.kept) keep_keys<S>(batch, chunk, slot);
    }
  }

  template <bool stores_tanh>
  void score(Index slot, S* tanh_row) const {
    const Index size = chunk.attention_dim, topic_stride = chunk.per_topic ? size : 0, columns = columns_of(chunk);
    const S* key = keys_of<S>(chunk, slot);
    T* row = scores + scores_at(batch, slot);
    for (Index topic = chunk.first_topic; topic < chunk.first_topic + chunk.topics; ++topic) {
      const T* query = static_cast<const T*>(chunk.queries) + topic * size;
      const T* weight = static_cast<const T*>(chunk.score_weight) + topic * topic_stride;
      Vec<T> total{};
      along<T>(size, [&, key, query, weight](Index at, Index count) __attribute__((always_inline)) {
        __builtin_prefetch(key + at + columns);
        if (stores_tanh) __builtin_prefetch(tanh_row + at + batch.topics * size, 1, 2);
        const Vec<T> t = tanh<T>(load(query + at, count) + load(key + at, count));
        total += load(weight + at, count) * t;
        if (stores_tanh) store(tanh_row + at, t, count);
      });
      row[topic] = sum<T>(total);
      key += topic_stride, tanh_row += topic_stride;
    }
  }
};

template <class T>
struct Fraction {
  Vec<T> numerator, denominator;
};

// Adds up w b / (b + Q a) over `group` vectors as one fraction. It holds for any keys, at four instructions a term.
template <class T, int group>
struct BoundedTerms {
  KeyFactors<T> key[group];
  Vec<T> weighted[group];

  TAE_INLINE BoundedTerms(const Vec<T>* keys, const Vec<T>* weights) {
    TAE_UNROLL
    for (int i = 0; i < group; ++i) key[i] = KeyFactors<T>(keys[i]), weighted[i] = weights[i] * key[i].b;
  }

  template <int first = 0, int count = group>
  TAE_INLINE Fraction<T> add(const Vec<T>* query) const {
    if constexpr (count == 1) {
      return {weighted[first], query[first] * key[first].a + key[first].b};
    } else {
      const auto x = add<first, count / 2>(query), y = add<first + count / 2, count / 2>(query);
      return {x.numerator * y.denominator + y.numerator * x.denominator, x.denominator * y.denominator};
    }
  }
};

// Gives the same fraction as `BoundedTerms` at three instructions a term, by adding up 1 / d with
// d = (1 + Q exp(2k)) / w. For |w| <= 1 the product of the d only grows, so it starts far below 1 to have room. It is
// largest for the largest Q, so one trial tells whether a token's keys overflow it. Each |q| must be within a third of
// `query_budget`, or clamping the keys would change the result.
template <class T, int group>
struct UnitTerms {
  static constexpr T start = sizeof(T) == 8 ? T(0x1p-512) : T(0x1p-64);
  Vec<T> slope[group];
  const Vec<T>* const inverse;  // These are 1 / w, and the first of them is multiplied by `start`.

  TAE_INLINE UnitTerms(const Vec<T>* keys, const Vec<T>* inverse) : inverse(inverse) {
    const Vec<T> saturated = splat(query_budget<T> * T(0.69));
    TAE_UNROLL
    for (int i = 0; i < group; ++i)
      slope[i] = exp_in_range<T>(min(max(keys[i], -saturated), saturated), 2) * inverse[i];
  }

  TAE_INLINE Fraction<T> add(const Vec<T>* query) const {
    Fraction<T> total{splat(start), query[0] * slope[0] + inverse[0]};
    TAE_UNROLL
    for (int i = 1; i < group; ++i) {
      const Vec<T> d = query[i] * slope[i] + inverse[i];
      total = {total.numerator * d + total.denominator, total.denominator * d};
    }
    return total;
  }

  TAE_INLINE bool in_range(const Vec<T>* largest_query) const {
    return all_below<T>(abs<T>(add(largest_query).denominator), sizeof(T) == 8 ? T(1e306) : T(1e37));
  }
};

// Scores shared weights with one division for `group` terms. With r = b / (b + Q a), a score is sum(w) - 2 w . r.
// Each group adds its own part of sum(w), so that no large constant builds up and then cancels.
template <class S, int group, class T = Wide<S>>
class FactoredScorer final : public Scorer {
  // With tiles of this size, the sums and one group's queries fit the first-level cache.
  static constexpr Index tile_slots = 4;
  static constexpr Index tile_topics = 32;

  // The constants of one group of vectors of columns.
  struct Columns {
    Vec<T> centre[group], largest_query[group];
    Vec<T> sum_of_w;
    Vec<T> scale, weight[group], inverse[group];  // -2w = scale * weight, and |weight| <= 1
  };

  const Batch& batch;
  const Chunk& chunk;
  T* const scores;
  const Index groups;
  const bool try_unit_terms;
  const Scratch<T> factors{groups, chunk.topics * group}, constants{groups, sizeof(Columns) / vector_bytes};

  Columns& columns(Index index) const { return *reinterpret_cast<Columns*>(constants[index]); }

 public:
  FactoredScorer(const Batch& batch, const Chunk& chunk, const CentredQueries<T>& queries, T* scores)
      : batch(batch), chunk(chunk), scores(scores), groups(ceil_div(queries.vectors, group)),
        try_unit_terms(group > 1 && chunk.attention_dim % (group * lanes<T>) == 0 && queries.fits(3, 1)) {
    for (Index index = 0; index < groups; ++index) {
      Columns& own = columns(index);
      own.scale = splat(T(1e-30)), own.sum_of_w = Vec<T>{};
      for (int i = 0; i < group; ++i) {
        const Index column = index * group + i, at = min(column * lanes<T>, chunk.attention_dim);
        own.centre[i] = queries.centre(column), own.largest_query[i] = queries.largest_factor(column);
        own.weight[i] = -2 * load(static_cast<const T*>(chunk.score_weight) + at, chunk.attention_dim - at);
        own.scale = max(own.scale, abs<T>(own.weight[i])), own.sum_of_w -= own.weight[i] / 2;
        for (Index topic = 0; topic < chunk.topics; ++topic)
          factors[index][topic * group + i] = queries.factor(topic, column);
      }
      for (int i = 0; i < group; ++i) own.inverse[i] = own.scale / own.weight[i], own.weight[i] /= own.scale;
      own.inverse[0] *= UnitTerms<T, group>::start;
    }
  }

  void operator()(Index begin, Index end) const override {
    for (Index first = begin; first < end; first += tile_slots) {
      const Index slots = min(tile_slots, end - first);
      for (Index topic = 0; topic < chunk.topics; topic += tile_topics)
        score_tile(first, slots, topic, min(tile_topics, chunk.topics - topic));
      for (Index slot = first; chunk.kept && slot < first + slots; ++slot) keep_keys<S>(batch, chunk, slot);
    }
  }

 private:
  void score_tile(Index first, Index slots, Index first_topic, Index topics) const {
    const Index size = chunk.attention_dim, state_bytes = batch.width * element_bytes(batch.dtype);
    const Index state_step = min<Index>(ceil_div(state_bytes, groups * topics), 64);
    static const Vec<T> zeros[tile_topics] = {};  // The first group adds to these, which saves clearing the totals.
    Vec<T> totals[tile_slots][tile_topics];

    for (Index index = 0; index < groups; ++index) {
      const Columns& own = columns(index);
      for (Index slot = 0; slot < slots; ++slot) {
        const S* row = keys_of<S>(chunk, first + slot);
        Vec<T> key[group];
        TAE_UNROLL
        for (int i = 0; i < group; ++i) {
          const Index at = min((index * group + i) * lanes<T>, size);
          __builtin_prefetch(row + at + tile_slots * size, 0, 2);
          key[i] = load(row + at, size - at) + own.centre[i];
        }

        const auto add_up = [&](const auto& terms) __attribute__((always_inline)) {
          const char* state = static_cast<const char*>(batch.values) + row_of(batch, first + slot) * state_bytes;
          const Vec<T>* query = factors[index] + first_topic * group;
          const Vec<T> scale = own.scale, sum_of_w = own.sum_of_w;
          const Vec<T>* const before = index ? totals[slot] : zeros;
          state += index * topics * state_step;
          // Each fraction is divided one turn later, when the division no longer has to wait for it.
          Fraction<T> pending = terms.add(query);
          for (Index topic = 1; topic < topics; ++topic, state += state_step) {
            __builtin_prefetch(state, 0, 2);
            totals[slot][topic - 1] = pending.numerator / pending.denominator * scale + sum_of_w + before[topic - 1];
            pending = terms.add(query += group);
          }
          totals[slot][topics - 1] = pending.numerator / pending.denominator * scale + sum_of_w + before[topics - 1];
        };
        if (try_unit_terms) {
          const UnitTerms<T, group> terms(key, own.inverse);
          if (terms.in_range(own.largest_query)) {
            add_up(terms);
            continue;
          }
        }
        add_up(BoundedTerms<T, group>(key, own.weight));
      }
    }

    for (Index slot = 0; slot < slots; ++slot) {
      T* row = scores + scores_at(batch, first + slot) + first_topic;
      for (Index topic = topics; topic % lanes<T>; ++topic) totals[slot][topic] = Vec<T>{};
      for (Index topic = 0; topic < topics; topic += lanes<T>)
        store(row + topic, sum_each<T>(totals[slot] + topic), topics - topic);
    }
  }
};

// Calls `body` with a scorer for the widest group that the queries allow and that a row fills by more than half.
template <class S, int group, class T, class Body>
void with_shared_scorer(const Batch& batch, const Chunk& chunk, const CentredQueries<T>& queries, T* scores,
                        Body body) {
  if constexpr (group == 0) body(TanhScorer<S>(batch, chunk, scores));
  else if (queries.vectors > group / 2 && queries.fits(1, group))
    body(FactoredScorer<S, group>(batch, chunk, queries, scores));
  else with_shared_scorer<S, group / 2>(batch, chunk, queries, scores, body);
}

// Whether the score weight is so large that the factored form would be less accurate than a plain tanh.
//
// The softmax feels a score's absolute error, which in the factored form is about an epsilon times the norm of w. A
// plain tanh does as badly unless its arguments are small, so a column whose queries are small counts for more.
template <class T>
bool too_fine_to_factor(const Chunk& chunk, const CentredQueries<T>& queries) {
  constexpr T largest_norm = 64;
  constexpr T largest_norm_where_small = 8;  // This limit holds in columns whose queries are all below 1.
  Vec<T> squares{};
  along<T>(chunk.attention_dim, [&](Index at, Index count) {
    const Vec<T> w = load(static_cast<const T*>(chunk.score_weight) + at, count);
    const Vec<T> part = queries.largest(at / lanes<T>) < 1 ? w / largest_norm_where_small : w / largest_norm;
    squares += part * part;
  });
  return sum<T>(squares) > 1;
}

// Calls `body` with the fastest scorer that is right for these weights. All give the same scores, but for rounding.
template <class S, class T, class Body>
void with_scorer(const Batch& batch, const Chunk& chunk, T* scores, Body body) {
  if (chunk.per_topic) return body(TanhScorer<S>(batch, chunk, scores));
  const CentredQueries<T> queries(chunk);
  if (too_fine_to_factor(chunk, queries)) return body(TanhScorer<S>(batch, chunk, scores));
  with_shared_scorer<S, CentredQueries<T>::widest_group>(batch, chunk, queries, scores, body);
}

}  // namespace tae::TAE_INSTRUCTION_SET

// The backward of equation (2). With t = tanh(q_i + k_j) and the scores' gradient g:
//   dk_j = w sum_i g (1 - t^2)      dq_i = w sum_j g (1 - t^2)      dw = sum_ij g t
#pragma once

#include "chunk.h"
#include "factored_tanh.h"

namespace tae::TAE_INSTRUCTION_SET {

// One call's arguments, and the sums over each part of its slots.
template <class T>
struct ScoreSums {
  const Batch& batch;
  const Chunk& chunk;
  const ScoreGradients& gradients;
  const Index slots = chunk.end - chunk.begin, size = chunk.attention_dim, vectors = ceil_div(size, lanes<T>);
  const Index weight_rows = chunk.per_topic ? chunk.topics : 1;
  const Index parts = min(batch.threads * runs_per_thread, ceil_div(slots, 64));
  const Scratch<T> query_sums{parts, vectors * chunk.topics};  // each [vectors, topics], before the factor w
  const Scratch<T> weight_sums{parts, vectors * weight_rows};  // each [vectors, weight_rows]

  Index weight_offset(Index row) const { return chunk.per_topic ? (chunk.first_topic + row) * size : 0; }
  TAE_INLINE Vec<T> weight(Index row, Index at) const {
    return load(static_cast<const T*>(chunk.score_weight) + weight_offset(row) + at, size - at);
  }
  TAE_INLINE const T* grad_scores(Index slot) const {
    return static_cast<const T*>(gradients.grad_scores) + (slot - chunk.begin) * batch.topics + chunk.first_topic;
  }

  // Runs body(begin, end, part) over the slots, and adds the parts' sums, scaled, to the gradients in fixed order.
  template <class Body>
  void accumulate(T query_scale, T weight_scale, const Body& body) const {
    parallel_for(batch.threads, 0, parts, [&](Index part) {
      query_sums.clear(part), weight_sums.clear(part);
      body(chunk.begin + slots * part / parts, chunk.begin + slots * (part + 1) / parts, part);
    });
    parallel_for(threads_for(batch, slots), 0, vectors, [&](Index column) {
      const Index at = column * lanes<T>;
      const auto add = [&](void* gradient, Index offset, Vec<T> scale, const Scratch<T>& sums, Index index) {
        T* const target = static_cast<T*>(gradient) + offset + at;
        Vec<T> total{};
        for (Index part = 0; part < parts; ++part) total += sums[part][index];
        store(target, load(target, size - at) + scale * total, size - at);
      };
      for (Index topic = 0; topic < chunk.topics; ++topic)
        add(gradients.grad_queries, (chunk.first_topic + topic) * size, query_scale * weight(topic, at), query_sums,
            column * chunk.topics + topic);
      for (Index row = 0; row < weight_rows; ++row)
        add(gradients.grad_score_weight, weight_offset(row), splat(weight_scale), weight_sums,
            column * weight_rows + row);
    });
  }
};

template <class S, bool kept, class T = Wide<S>>
void backward_per_topic(const ScoreSums<T>& call) {
  const Batch& batch = call.batch;
  const Chunk& chunk = call.chunk;
  call.accumulate(1, 1, [&](Index begin, Index end, Index part) {
    const Index size = call.size, topics = chunk.topics;
    for (Index slot = begin; slot < end; ++slot) {
      const bool converted = kept && batch.dtype != chunk.key_dtype;
      if (converted) restore<S>(batch, chunk, slot);
      S* target = keys_of<S>(chunk, slot);
      const S* source = kept && !converted ? reinterpret_cast<const S*>(kept_of(batch, chunk, slot)) : target;
      const S* next = kept && !converted ? reinterpret_cast<const S*>(kept_of(batch, chunk, min(slot + 2, end - 1)))
                                         : keys_of<S>(chunk, slot + 1);
      for (Index topic = 0; topic < topics; ++topic, source += size, next += size, target += size) {
        const T* query = static_cast<const T*>(chunk.queries) + call.weight_offset(topic);
        const T* weight = static_cast<const T*>(chunk.score_weight) + call.weight_offset(topic);
        Vec<T>* const query_sums = call.query_sums[part] + topic;
        Vec<T>* const weight_sums = call.weight_sums[part] + topic;
        const T gradient = call.grad_scores(slot)[topic];
        along<T>(size, [=](Index at, Index count) __attribute__((always_inline)) {
          const Index column = std::size_t(at) / lanes<T>;
          __builtin_prefetch(next + at, 0, 2);
          if (kept) __builtin_prefetch(target + topics * size + at, 1);
          const Vec<T> x = load(source + at, count), t = kept ? x : tanh<T>(load(query + at, count) + x);
          const Vec<T> grad_sum = gradient * (1 - t * t);
          query_sums[column * topics] += grad_sum;
          weight_sums[column * topics] += gradient * t;
          store(target + at, grad_sum * load(weight + at, count), count);
        });
      }
    }
  });
}

// Calls use(topic, u) for `group` topics of one slot, with one division.
// It works in u = r - 1/2, for which t = -2u and 1 - t^2 = 4 (1/4 - u^2).
template <class T, int group, class Use>
TAE_INLINE void with_ratios(const Vec<T>* query, const KeyFactors<T>& key, Use use) {
  Vec<T> denominator[group], product[group];  // product[i] is that of the denominators 0 to i
  TAE_UNROLL
  for (int topic = 0; topic < group; ++topic) {
    denominator[topic] = query[topic] * key.a + key.b;
    product[topic] = topic ? product[topic - 1] * denominator[topic] : denominator[topic];
  }
  Vec<T> ratio = key.b / product[group - 1];  // b / product[topic] as the loop goes down
  TAE_UNROLL
  for (int topic = group - 1; topic >= 0; --topic) {
    use(topic, (topic ? ratio * product[topic - 1] : ratio) - T(0.5));
    ratio *= denominator[topic];
  }
}

// The terms of `tile` slots in one vector of columns.
template <class T, int tile>
struct TileTerms {
  const Vec<T>* const query;
  const T* const grad_scores;
  Vec<T>* const query_sums;
  const Index topics;
  KeyFactors<T> key[tile] = {};
  Vec<T> grad_key[tile] = {}, grad_weight[tile] = {};

  TAE_INLINE void add(int slot, Index topic, Vec<T> u, Vec<T>& grad_query) {
    const Vec<T> slope = T(0.25) - u * u;
    const T gradient = grad_scores[slot * topics + topic];
    grad_key[slot] += gradient * slope;
    grad_query += gradient * slope;
    grad_weight[slot] += gradient * u;
  }

  // For 32 registers: the sums run while the next division does.
  template <int group>
  TAE_INLINE void in_one_pass(Index begin, Index end) {
    for (Index topic = begin; topic < end; topic += group) {
      Vec<T> grad_query[group];
      TAE_UNROLL
      for (int i = 0; i < group; ++i) grad_query[i] = query_sums[topic + i];
      TAE_UNROLL
      for (int slot = 0; slot < tile; ++slot)
        with_ratios<T, group>(query + topic, key[slot], [&](int i, Vec<T> u) __attribute__((always_inline)) {
          add(slot, topic + i, u, grad_query[i]);
        });
      TAE_UNROLL
      for (int i = 0; i < group; ++i) query_sums[topic + i] = grad_query[i];
    }
  }

  // For 16, which hold either the keys or the sums. On Zen 3 this is an eighth faster than one pass.
  template <int group>
  TAE_INLINE void in_two_passes(Index begin, Index end) {
    constexpr Index span = 32 * group;
    for (Index first = begin; first < end; first += span) {
      const Index count = min(span, end - first);
      Vec<T> ratios[span][tile];
      for (Index topic = 0; topic < count; topic += group) {
        TAE_UNROLL
        for (int slot = 0; slot < tile; ++slot)
          with_ratios<T, group>(query + first + topic, key[slot], [&](int i, Vec<T> u) __attribute__((always_inline)) {
            ratios[topic + i][slot] = u;
          });
      }
      for (Index topic = 0; topic < count; ++topic) {
        Vec<T> grad_query = query_sums[first + topic];
        TAE_UNROLL
        for (int slot = 0; slot < tile; ++slot) add(slot, first + topic, ratios[topic][slot], grad_query);
        query_sums[first + topic] = grad_query;
      }
    }
  }

  // With a tanh for each term. `queries` has the column's queries as they came, `size` apart.
  TAE_INLINE void by_tanh(const Vec<T>* keys, const T* queries, Index size, Index count) {
    for (Index topic = 0; topic < topics; ++topic) {
      const Vec<T> original = load(queries + topic * size, count);
      Vec<T> grad_query = query_sums[topic];
      TAE_UNROLL
      for (int slot = 0; slot < tile; ++slot) add(slot, topic, tanh<T>(original + keys[slot]) * T(-0.5), grad_query);
      query_sums[topic] = grad_query;
    }
  }

  // Topics [begin, end), which are whole groups.
  template <int group>
  TAE_INLINE void add_topics(Index begin, Index end) {
    if constexpr (vector_registers >= 32) in_one_pass<group>(begin, end);
    else in_two_passes<group>(begin, end);
  }
};

// With shared weights. Each vector of columns takes the fastest form that is right for it.
template <class S, class T = Wide<S>>
class SharedBackward {
  // Three terms take as long as their division, so a wider group would gain nothing.
  enum Form { by_threes, by_ones, by_tanh };
  // Among keys this large on average, hardly a term is unsaturated. The gradients then come from slopes near 0, which
  // a shared division gives several times less accurately than a plain tanh does.
  static constexpr T saturating = 32;
  struct Column {
    Vec<T> centre;
    Form form;
  };

  const ScoreSums<T>& call;
  const Batch& batch = call.batch;
  const Chunk& chunk = call.chunk;
  const Scratch<T> factors{call.vectors, chunk.topics}, columns{call.vectors, sizeof(Column) / vector_bytes};

  Column& column_at(Index column) const { return *reinterpret_cast<Column*>(columns[column]); }

 public:
  explicit SharedBackward(const ScoreSums<T>& call) : call(call) {
    const CentredQueries<T> queries(chunk);
    for (Index column = 0; column < call.vectors; ++column) {
      const bool factored = queries.column_fits(column, 1) && !too_fine_to_factor(queries, column);
      const Form form = !factored ? by_tanh : queries.column_fits(column, 3) ? by_threes : by_ones;
      column_at(column) = {queries.centre(column), form};
      for (Index topic = 0; topic < chunk.topics; ++topic) factors[column][topic] = queries.factor(topic, column);
    }
  }

  void run() const {
    call.accumulate(4, -2, [&](Index slot, Index end, Index part) {
      for (; slot + 4 <= end; slot += 4) add_tile<4>(slot, part);
      for (; slot < end; ++slot) add_tile<1>(slot, part);
    });
  }

 private:
  // dw is a sum of tanh themselves, so it has their relative error.
  bool too_fine_to_factor(const CentredQueries<T>& queries, Index column) const {
    constexpr T small = T(1) / 64;
    const Index at = column * lanes<T>;
    Vec<T> found{};
    with_dtype(batch.dtype, [&](auto value) {
      using Kept = decltype(value);
      if constexpr (std::is_same_v<Wide<Kept>, T>)
        found = with_small_keys(queries.small(column, small), chunk, small, [&](Index slot) {
          return load(reinterpret_cast<const Kept*>(kept_of(batch, chunk, slot)) + at, call.size - at);
        });
    });
    return !all_below<T>(found, 1);
  }

  template <int tile>
  void add_tile(Index first, Index part) const {
    const Index size = call.size, topics = chunk.topics, kept_bytes = element_bytes(batch.dtype);
    S* const keys = keys_of<S>(chunk, first);
    const char* next[tile];
    for (int slot = 0; slot < tile; ++slot) {
      restore<S>(batch, chunk, first + slot);
      next[slot] = kept_of(batch, chunk, min(first + tile + slot, chunk.end - 1));
    }
    for (Index column = 0; column < call.vectors; ++column) {
      const Index at = column * lanes<T>;
      const Column& own = column_at(column);
      Vec<T>* const query_sums = call.query_sums[part] + column * topics;
      TileTerms<T, tile> terms{factors[column], call.grad_scores(first), query_sums, topics};
      Vec<T> key[tile], magnitudes{};
      TAE_UNROLL
      for (int slot = 0; slot < tile; ++slot) {
        __builtin_prefetch(next[slot] + at * kept_bytes);
        __builtin_prefetch(keys + (slot + tile) * size + at, 1);
        key[slot] = load(keys + slot * size + at, size - at);
        magnitudes += abs<T>(key[slot]);
      }
      if (own.form == by_tanh || !all_below<T>(magnitudes, tile * saturating)) {
        terms.by_tanh(key, static_cast<const T*>(chunk.queries) + at, size, size - at);
      } else {
        TAE_UNROLL
        for (int slot = 0; slot < tile; ++slot) terms.key[slot] = KeyFactors<T>(key[slot] + own.centre);
        const Index grouped = own.form == by_threes ? topics - topics % 3 : 0;
        terms.template add_topics<3>(0, grouped);
        terms.template add_topics<1>(grouped, topics);
      }

      const Vec<T> weight = 4 * call.weight(0, at);
      TAE_UNROLL
      for (int slot = 0; slot < tile; ++slot) {
        store(keys + slot * size + at, terms.grad_key[slot] * weight, size - at);
        if (slot) terms.grad_weight[0] += terms.grad_weight[slot];
      }
      call.weight_sums[part][column] += terms.grad_weight[0];
    }
  }
};

template <class S, class T = Wide<S>>
void score_backward(const Batch& batch, const Chunk& chunk, const ScoreGradients& gradients) {
  const ScoreSums<T> call{batch, chunk, gradients};
  if (!chunk.per_topic) SharedBackward<S>(call).run();
  else if (chunk.kept) backward_per_topic<S, true>(call);
  else backward_per_topic<S, false>(call);
}

}  // namespace tae::TAE_INSTRUCTION_SET

// The backward of equation (2). With t = tanh(q_i + k_j) and the scores' gradient g:
//   dk_j = w sum_i g (1 - t^2)      dq_i = w sum_j g (1 - t^2)      dw = sum_ij g t
#pragma once

#include "chunk.h"
#include "factored_tanh.h"

namespace tae::TAE_INSTRUCTION_SET {

// A key's gradient this small counts as 0. It would bring subnormal numbers into torch's products, which they slow.
template <class T>
TAE_INLINE Vec<T> flush_tiny(Vec<T> gradient) {
  return abs<T>(gradient) < (sizeof(T) == 8 ? T(1e-300) : T(1e-35)) ? Vec<T>{} : gradient;
}

// One call's arguments. Its slots are cut into *parts*, each with sums of its own for the queries and the score weight.
template <class T>
struct ScoreSums {
  const Batch& batch;
  const Chunk& chunk;
  const ScoreGradients& gradients;
  const Index slots = chunk.end - chunk.begin, size = chunk.attention_dim, vectors = ceil_div(size, lanes<T>);
  const Index weight_rows = chunk.per_topic ? chunk.topics : 1;
  const Index parts = min(batch.threads * runs_per_thread, ceil_div(slots, 64));
  const Scratch<T> query_sums{parts, vectors * chunk.topics};  // Each row is [vectors, topics], without the factor w.
  const Scratch<T> weight_sums{parts, vectors * weight_rows};  // Each row is [vectors, weight_rows].

  Index weight_offset(Index row) const { return chunk.per_topic ? (chunk.first_topic + row) * size : 0; }
  TAE_INLINE Vec<T> weight(Index row, Index at) const {
    return load(static_cast<const T*>(chunk.score_weight) + weight_offset(row) + at, size - at);
  }
  TAE_INLINE T* grad_scores(Index slot) const {
    return static_cast<T*>(gradients.grad_scores) + (slot - chunk.begin) * batch.topics + chunk.first_topic;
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

// With `kept`, the tanh is read from what the forward stored. Otherwise it is computed from the chunk's keys.
template <class S, bool kept, class T = Wide<S>>
void backward_per_topic(const ScoreSums<T>& call) {
  const Batch& batch = call.batch;
  const Chunk& chunk = call.chunk;
  call.accumulate(1, 1, [&](Index begin, Index end, Index part) {
    const Index size = call.size, topics = chunk.topics;
    for (Index slot = begin; slot < end; ++slot) {
      S* target = keys_of<S>(chunk, slot);
      const S* source = kept ? tanh_of<S>(batch, chunk, slot) : target;
      const S* next = kept ? tanh_of<S>(batch, chunk, min(slot + 2, end - 1)) : keys_of<S>(chunk, slot + 1);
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
          const Vec<T> x = load(source + at, count), t = kept ? x : rounded<S>(tanh<T>(load(query + at, count) + x));
          const Vec<T> grad_sum = gradient * (1 - t * t);
          query_sums[column * topics] += grad_sum;
          weight_sums[column * topics] += gradient * t;
          store(target + at, flush_tiny<T>(grad_sum * load(weight + at, count)), count);
        });
      }
    }
  });
}

// With shared weights, the backward uses the factors of factored_tanh.h. With v = 1 / (b + Q a):
//   1 - t^2 = 4 Q a b v^2      t = tanh(q) + 2 (a - b) v Q / (1 + Q)
template <class T>
struct QueryFactors {
  Vec<T> power, share, half_tanh;  // Q, Q / (1 + Q) and tanh(q) / 2
};

// Calls use(topic, v) for `group` topics of one slot, with one division.
template <class T, int group, class Use>
TAE_INLINE void with_inverses(const QueryFactors<T>* query, const KeyFactors<T>& key, Use use) {
  Vec<T> denominator[group], product[group];  // product[i] multiplies the denominators 0 to i.
  TAE_UNROLL
  for (int topic = 0; topic < group; ++topic) {
    denominator[topic] = query[topic].power * key.a + key.b;
    product[topic] = topic ? product[topic - 1] * denominator[topic] : denominator[topic];
  }
  Vec<T> inverse = 1 / product[group - 1];  // As the loop goes down, this stays 1 / product[topic].
  TAE_UNROLL
  for (int topic = group - 1; topic >= 0; --topic) {
    use(topic, topic ? inverse * product[topic - 1] : inverse);
    inverse *= denominator[topic];
  }
}

// Sums the terms of `tile` slots in one vector of columns. A factor that all terms of a sum have is left out, and the
// caller multiplies by it afterwards. `in_range` says that v^2 cannot overflow. Q can then be left out of the queries'
// sums too, which saves an instruction a term.
template <class T, int tile, bool in_range>
struct TileTerms {
  const QueryFactors<T>* const query;
  const T* const grad_scores;
  Vec<T>* const query_sums;
  const Index stride;  // The distance between two slots in `grad_scores`.
  KeyFactors<T> key[tile] = {};
  Vec<T> grad_key[tile] = {}, grad_weight[tile] = {};

  TAE_INLINE void add(int slot, Index topic, Vec<T> v, Vec<T>& grad_query) {
    const Vec<T> gv = grad_scores[slot * stride + topic] * v;
    const Vec<T> slope = gv * (in_range ? v : v * query[topic].power);
    grad_key[slot] += in_range ? slope * query[topic].power : slope;
    grad_query += slope * key[slot].product;
    grad_weight[slot] += gv * query[topic].share;
  }

  // With 32 vector registers, the sums are taken while the next division runs.
  template <int group>
  TAE_INLINE void in_one_pass(Index begin, Index end) {
    for (Index topic = begin; topic < end; topic += group) {
      Vec<T> grad_query[group];
      TAE_UNROLL
      for (int i = 0; i < group; ++i) grad_query[i] = query_sums[topic + i];
      TAE_UNROLL
      for (int slot = 0; slot < tile; ++slot)
        with_inverses<T, group>(query + topic, key[slot], [&](int i, Vec<T> v) __attribute__((always_inline)) {
          add(slot, topic + i, v, grad_query[i]);
        });
      TAE_UNROLL
      for (int i = 0; i < group; ++i) query_sums[topic + i] = grad_query[i];
    }
  }

  // 16 vector registers hold either the keys or the sums, so this divides first and sums afterwards. On Zen 3 that is
  // an eighth faster than one pass.
  template <int group>
  TAE_INLINE void in_two_passes(Index begin, Index end) {
    constexpr Index span = 32 * group;
    for (Index first = begin; first < end; first += span) {
      const Index count = min(span, end - first);
      Vec<T> vs[span][tile];
      for (Index topic = 0; topic < count; topic += group) {
        TAE_UNROLL
        for (int slot = 0; slot < tile; ++slot)
          with_inverses<T, group>(query + first + topic, key[slot],
                                  [&](int i, Vec<T> v) __attribute__((always_inline)) { vs[topic + i][slot] = v; });
      }
      for (Index topic = 0; topic < count; ++topic) {
        Vec<T> grad_query = query_sums[first + topic];
        TAE_UNROLL
        for (int slot = 0; slot < tile; ++slot) add(slot, first + topic, vs[topic][slot], grad_query);
        query_sums[first + topic] = grad_query;
      }
    }
  }

  // Adds topics [begin, end), whose number must be a multiple of `group`.
  template <int group>
  TAE_INLINE void add_topics(Index begin, Index end) {
    if constexpr (vector_registers >= 32) in_one_pass<group>(begin, end);
    else in_two_passes<group>(begin, end);
  }
};

// AMD's processors with AVX-512 divide in less time than the multiplications take that would share a division.
inline bool divides_quickly() {
#if defined(__AVX512F__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// The backward for shared weights. Each vector of columns takes the fastest form that its queries allow: one division
// for three topics, one for each topic, or a plain tanh.
template <class S, class T = Wide<S>>
class SharedBackward {
  // Three terms take as long as their division, so a wider group would gain nothing. The limits on |q| keep v^2 and
  // Q v^2 below exp(43), which leaves half of float's range to the gradient.
  enum Form { by_threes, by_ones, by_tanh };
  static constexpr T limit_of_threes = query_budget<T> / 3;
  static constexpr T limit_of_ones = 2 * limit_of_threes;

  const ScoreSums<T>& call;
  const Batch& batch = call.batch;
  const Chunk& chunk = call.chunk;
  const Scratch<T> factors{call.vectors, 3 * chunk.topics}, forms{1, ceil_div(call.vectors, lanes<T>)};
  const Index in_threes = divides_quickly() ? 0 : chunk.topics - chunk.topics % 3;
  const Scratch<T> topic_sums{call.parts, ceil_div(chunk.topics, lanes<T>)};  // These sum g over each part's slots.

  QueryFactors<T>* factors_of(Index column) const { return reinterpret_cast<QueryFactors<T>*>(factors[column]); }
  Form form_of(Index column) const { return Form(int(forms.scalars(0)[column])); }
  TAE_INLINE Vec<T> query(Index topic, Index at) const {
    return load(static_cast<const T*>(chunk.queries) + topic * call.size + at, call.size - at);
  }

 public:
  explicit SharedBackward(const ScoreSums<T>& call) : call(call) {
    for (Index column = 0; column < call.vectors; ++column) {
      Vec<T> spread{};
      for (Index topic = 0; topic < chunk.topics; ++topic) {
        const Vec<T> q = query(topic, column * lanes<T>), power = exp_in_range<T>(q, 2);
        spread = max(spread, abs<T>(q)) + q * 0;  // This becomes NaN if q is not finite.
        factors_of(column)[topic] = {power, power / (1 + power), tanh<T>(q) / 2};
      }
      const bool threes = all_below<T>(spread, limit_of_threes), ones = all_below<T>(spread, limit_of_ones);
      forms.scalars(0)[column] = T(threes ? by_threes : ones ? by_ones : by_tanh);
    }
  }

  void run() const {
    call.accumulate(4, 2, [&](Index slot, Index end, Index part) {
      const T rescale = shrink_if_huge(call.grad_scores(slot), (end - slot) * chunk.topics);
      topic_sums.clear(part);
      for (; slot + 4 <= end; slot += 4) add_tile<4>(slot, part, rescale);
      for (; slot < end; ++slot) add_tile<1>(slot, part, rescale);
      // The factored forms have left out the term tanh(q) and the factor Q, which are put in here.
      for (Index column = 0; column < call.vectors; ++column) {
        for (Index topic = 0; topic < chunk.topics && form_of(column) != by_tanh; ++topic) {
          const QueryFactors<T>& own = factors_of(column)[topic];
          call.weight_sums[part][column] += topic_sums.scalars(part)[topic] * own.half_tanh;
          if (form_of(column) == by_threes) call.query_sums[part][column * chunk.topics + topic] *= own.power;
        }
        call.weight_sums[part][column] *= rescale;
        for (Index topic = 0; topic < chunk.topics; ++topic)
          call.query_sums[part][column * chunk.topics + topic] *= rescale;
      }
    });
  }

 private:
  // The factored forms multiply a score's gradient by up to exp(43) before they divide again, which would overflow for
  // states near 1e30. This scales such gradients down by a power of two, and returns the factor that undoes it.
  static T shrink_if_huge(T* gradients, Index count) {
    constexpr T huge = sizeof(T) == 8 ? T(0x1p380) : T(0x1p50);
    constexpr T factor = sizeof(T) == 8 ? T(0x1p600) : T(0x1p72);
    Vec<T> peak{};
    along<T>(count, [&](Index at, Index size) { peak = max(peak, abs<T>(load(gradients + at, size))); });
    if (all_below<T>(peak, huge)) return 1;
    for (Index at = 0; at < count; ++at) gradients[at] /= factor;
    return factor;
  }

  // Takes `tile` slots from `first` on. Their keys' gradient is multiplied by `rescale`.
  template <int tile>
  void add_tile(Index first, Index part, T rescale) const {
    const Index size = call.size, topics = chunk.topics, kept_bytes = element_bytes(batch.dtype);
    S* const targets = keys_of<S>(chunk, first);
    const T* const grad_scores = call.grad_scores(first);
    const S* sources[tile];
    const char* next[tile];
    for (int slot = 0; slot < tile; ++slot) {
      const bool converted = batch.dtype != chunk.key_dtype;
      if (converted) restore_keys<S>(batch, chunk, first + slot);
      sources[slot] = converted ? targets + slot * size : reinterpret_cast<S*>(kept_of(batch, chunk, first + slot));
      next[slot] = kept_of(batch, chunk, min(first + tile + slot, chunk.end - 1));
      along<T>(topics, [&](Index at, Index count) __attribute__((always_inline)) {
        topic_sums[part][at / lanes<T>] += load(grad_scores + slot * topics + at, count);
      });
    }
    for (Index column = 0; column < call.vectors; ++column) {
      const Index at = column * lanes<T>;
      Vec<T>* const query_sums = call.query_sums[part] + column * topics;
      Vec<T> key[tile], grad_key[tile] = {}, grad_weight{};
      TAE_UNROLL
      for (int slot = 0; slot < tile; ++slot) {
        __builtin_prefetch(next[slot] + at * kept_bytes);
        __builtin_prefetch(targets + (slot + tile) * size + at, 1);
        key[slot] = load(sources[slot] + at, size - at);
      }

      const auto factored = [&](auto terms, Index grouped) __attribute__((always_inline)) {
        TAE_UNROLL
        for (int slot = 0; slot < tile; ++slot) terms.key[slot] = KeyFactors<T>(key[slot]);
        terms.template add_topics<3>(0, grouped);
        terms.template add_topics<1>(grouped, topics);
        TAE_UNROLL
        for (int slot = 0; slot < tile; ++slot) {
          grad_key[slot] = terms.grad_key[slot] * terms.key[slot].product;
          grad_weight += terms.grad_weight[slot] * terms.key[slot].difference;
        }
      };
      if (form_of(column) == by_threes) {
        factored(TileTerms<T, tile, true>{factors_of(column), grad_scores, query_sums, topics}, in_threes);
      } else if (form_of(column) == by_ones) {
        factored(TileTerms<T, tile, false>{factors_of(column), grad_scores, query_sums, topics}, 0);
      } else {
        for (Index topic = 0; topic < topics; ++topic) {
          Vec<T> grad_query = query_sums[topic];
          TAE_UNROLL
          for (int slot = 0; slot < tile; ++slot) {
            const T gradient = grad_scores[slot * topics + topic];
            const Vec<T> half = tanh<T>(query(topic, at) + key[slot]) * T(0.5), slope = T(0.25) - half * half;
            grad_key[slot] += gradient * slope, grad_query += gradient * slope, grad_weight += gradient * half;
          }
          query_sums[topic] = grad_query;
        }
      }

      const Vec<T> weight = 4 * rescale * call.weight(0, at);
      TAE_UNROLL
      for (int slot = 0; slot < tile; ++slot)
        store(targets + slot * size + at, flush_tiny<T>(grad_key[slot] * weight), size - at);
      call.weight_sums[part][column] += grad_weight;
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

// tanh(q + k) = 1 - 2b / (b + Q a), where Q = exp(2q) and a / b = exp(2k). So exponentials are needed only once for
// each query and once for each key. docs/kernels.md derives this, and its range.
//
// Which form of tanh a term takes depends on the weights and on its own row alone, never on the rest of the batch.
#pragma once

#include "dtypes.h"
#include "exponential.h"
#include "threads.h"

namespace tae::TAE_INSTRUCTION_SET {

// The |q| of the terms that share a division may add up to this much. In float the product of their denominators then
// lies within exp(+-70), and what underflows on the way is below 1e-9 of the result.
template <class T>
constexpr T query_budget = sizeof(T) == 8 ? 320 : 32;

// The factors of a vector of keys: a / b = exp(2k), and the larger of a and b is 1.
template <class T>
struct KeyFactors {
  Vec<T> a, b;
  Vec<T> product, difference;  // These are a b and a - b, accurate however small they are.

  KeyFactors() = default;
  TAE_INLINE explicit KeyFactors(Vec<T> key) {
    const Vec<T> one = splat(T(1)), limit = splat(exp_limit<T> / 2);
    const Reduced<T> power(min(abs<T>(key), limit), -2);
    const Vec<T> small = power.value();
    a = key > 0 ? one : small;
    b = key > 0 ? small : one;
    product = abs<T>(key) > limit ? Vec<T>{} : small;
    difference = key > 0 ? -power.minus_one() : power.minus_one();
  }
};

// The queries, with each column's mid-range moved over to the keys: q + k is the same, and |q| is as small as can be.
template <class T>
class CentredQueries {
  const T* const queries;
  const Index topics, attention_dim;
  // For each vector of columns: the queries' mid-range, their largest distance from it, and their largest |q|.
  const Scratch<T> columns;

 public:
  static constexpr int widest_group = 8;
  // The number of vectors in a row of keys. Up to the next multiple of `widest_group`, further columns read as 0.
  const Index vectors;

  explicit CentredQueries(const Chunk& chunk)
      : queries(static_cast<const T*>(chunk.queries)),
        topics(chunk.topics),
        attention_dim(chunk.attention_dim),
        columns(ceil_div(attention_dim, lanes<T>) + widest_group, 3),
        vectors(ceil_div(attention_dim, lanes<T>)) {
    for (Index column = 0; column < vectors + widest_group; ++column) {
      Vec<T> low = original(0, column), high = low, nan_if_not_finite{};
      for (Index topic = 0; topic < topics && column < vectors; ++topic) {
        const Vec<T> query = original(topic, column);
        low = min(low, query), high = max(high, query), nan_if_not_finite += query * 0;
      }
      columns[column][0] = (high + low) / 2;
      columns[column][1] = max(high - centre(column), centre(column) - low) + nan_if_not_finite;
      columns[column][2] = max(high, -low);
    }
  }

  Vec<T> centre(Index column) const { return columns[column][0]; }
  Vec<T> largest(Index column) const { return columns[column][2]; }
  Vec<T> factor(Index topic, Index column) const {
    return exp_in_range<T>(original(topic, column) - centre(column), 2);
  }
  Vec<T> largest_factor(Index column) const { return exp_in_range<T>(columns[column][1], 2); }

  // Whether a division can be shared by `topic_group` topics of each of `column_group` neighbouring vectors.
  // It is false if a query is not finite.
  bool fits(int topic_group, int column_group) const {
    for (Index first = 0; first < vectors; first += column_group) {
      Vec<T> spread{};
      for (Index column = first; column < first + column_group; ++column) spread += columns[column][1];
      if (!all_below<T>(spread * T(topic_group), query_budget<T>)) return false;
    }
    return true;
  }

 private:
  Vec<T> original(Index topic, Index column) const {
    const Index at = min(column * lanes<T>, attention_dim);
    return load(queries + topic * attention_dim + at, attention_dim - at);
  }
};

}  // namespace tae::TAE_INSTRUCTION_SET

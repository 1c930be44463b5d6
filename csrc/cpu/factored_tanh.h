// tanh(q + k) = 1 - 2r with r = b / (b + Q a), where Q = exp(2q) and a / b = exp(2k): see docs/kernels.md.
//
// The larger of a and b is 1, so a denominator lies within exp(+-2|q|), up to a factor of 2, whatever k is. Several
// terms can share one division as long as the product of their denominators stays in range.
#pragma once

#include "dtypes.h"
#include "exponential.h"
#include "threads.h"

namespace tae::TAE_INSTRUCTION_SET {

// The most that the |q| of terms sharing a division may add up to. In float the product then lies within exp(+-70),
// and what underflows on the way is below 1e-9 of the result.
template <class T>
constexpr T query_budget = sizeof(T) == 8 ? 320 : 32;

template <class T>
struct KeyFactors {
  Vec<T> a, b;

  KeyFactors() = default;
  TAE_INLINE explicit KeyFactors(Vec<T> key) {
    const Vec<T> one = splat(T(1)), small = exp_in_range<T>(min(abs<T>(key), splat(exp_limit<T> / 2)), -2);
    a = key > 0 ? one : small;
    b = key > 0 ? small : one;
  }
};

// The queries, with each column's mid-range moved over to the keys: q + k is the same, and |q| is as small as can be.
template <class T>
class CentredQueries {
  const T* const queries;
  const Index topics, attention_dim;
  const Scratch<T> columns;  // for each vector of them: the mid-range, the reach from there, and the reach from 0

 public:
  static constexpr int widest_group = 8;
  const Index vectors;  // in a row of keys. Up to the next multiple of `widest_group`, columns read as 0.

  explicit CentredQueries(const Chunk& chunk)
      : queries(static_cast<const T*>(chunk.queries)),
        topics(chunk.topics),
        attention_dim(chunk.attention_dim),
        columns(ceil_div(attention_dim, lanes<T>) + widest_group, 3),
        vectors(ceil_div(attention_dim, lanes<T>)) {
    for (Index column = 0; column < vectors + widest_group; ++column) {
      Vec<T> low = original(0, column), high = low, poison{};
      for (Index topic = 0; topic < topics && column < vectors; ++topic) {
        const Vec<T> query = original(topic, column);
        low = min(low, query), high = max(high, query), poison += query * 0;
      }
      columns[column][0] = (high + low) / 2;
      columns[column][1] = max(high - centre(column), centre(column) - low) + poison;
      columns[column][2] = max(high, -low);
    }
  }

  Vec<T> centre(Index column) const { return columns[column][0]; }
  Vec<T> factor(Index topic, Index column) const {
    return exp_in_range<T>(original(topic, column) - centre(column), 2);
  }
  Vec<T> largest_factor(Index column) const { return exp_in_range<T>(columns[column][1], 2); }

  // 1 in the columns whose queries, as they came, are all within the limit, and 0 in the others.
  Vec<T> small(Index column, T limit) const {
    Vec<T> exists{};
    for (Index lane = 0; lane < min(lanes<T>, attention_dim - column * lanes<T>); ++lane) exists[lane] = 1;
    return columns[column][2] < limit ? exists : Vec<T>{};
  }

  // Whether this many topics of one vector of columns can share a division. Never, if a query is not finite.
  bool column_fits(Index column, int group) const {
    return all_below<T>(columns[column][1] * T(group), query_budget<T>);
  }

  // Whether a division can be shared by `topic_group` topics of each of `column_group` neighbouring vectors.
  bool fits(int topic_group, int column_group) const {
    for (Index first = 0; first < vectors; first += column_group) {
      Vec<T> reach{};
      for (Index column = first; column < first + column_group; ++column) reach += columns[column][1];
      if (!all_below<T>(reach * T(topic_group), query_budget<T>)) return false;
    }
    return true;
  }

 private:
  Vec<T> original(Index topic, Index column) const {
    const Index at = min(column * lanes<T>, attention_dim);
    return load(queries + topic * attention_dim + at, attention_dim - at);
  }
};

// 1 - 2r has an absolute error of one epsilon, however small it is, while a plain tanh has a relative one. That can
// only show in a column whose queries and keys are both small.
//
// Of the columns that are 1 in `suspects`, leaves those where under a quarter of the chunk's keys, key(slot), reach
// the limit. It reads no more keys than it takes to clear them all.
template <class T, class Key>
Vec<T> with_small_keys(Vec<T> suspects, const Chunk& chunk, T limit, const Key& key) {
  Vec<T> lacking = suspects * T(ceil_div(chunk.end - chunk.begin, 4));
  for (Index slot = chunk.begin; slot < chunk.end && !all_below<T>(lacking, 1); ++slot)
    lacking -= abs<T>(key(slot)) < limit ? Vec<T>{} : suspects;
  return lacking > 0 ? suspects : Vec<T>{};
}

}  // namespace tae::TAE_INSTRUCTION_SET

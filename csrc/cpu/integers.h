// Rounds the factors of a matrix product to 16-bit integers, which x86 multiplies at twice the rate of float32.
//
// Each row of the left factor and each column of the right one is a *line*. A line is rounded to whole multiples of a
// *step* of its own, and the product of two lines is their integers' product times both steps. docs/cpu.md has more.
#pragma once

#include "tile.h"
#include "tokens.h"

namespace tae::TAE_INSTRUCTION_SET {

using Floats = Vec<float>;

// The most terms in one sum. The rounding error grows with their square root, so longer sums are cut into panels.
constexpr Index max_panel_depth = 512;
// The largest Euclidean norm of a line, in steps. By Cauchy-Schwarz, no 32-bit sum overflows while both norms are below
// 2^15.5 = 46,341. Rounding adds at most sqrt(max_panel_depth) / 2 = 12 to a norm.
constexpr float max_norm_in_steps = 46320;
// The largest entry of a line, in steps. It must fit 16 bits.
constexpr float max_entry_in_steps = 32760;
// The standard deviation of a product's rounding error, in units of both steps multiplied. Each entry of either line is
// off by a step / sqrt(12), and meets the whole of the other line, so this is max_norm_in_steps * sqrt(2 / 12).
constexpr float error_in_steps = 18910;

TAE_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (Index lane = 0; lane < lanes<float>; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// The sizes of several lines, one in each lane.
struct LineSizes {
  Floats peak;  // the largest absolute value of an entry
  Floats norm;  // the Euclidean norm, which is infinite or NaN if an entry is

  // The smallest steps with which the lines fit. A step that is not finite makes the line's products so too.
  TAE_INLINE Floats steps() const {
    return max(max(norm * (1 / max_norm_in_steps), peak * (1 / max_entry_in_steps)), splat(__FLT_MIN__));
  }
};

struct PeakAndSquares {
  Floats peak{}, squares{};

  TAE_INLINE void add(Floats entry) { peak = max(peak, abs<float>(entry)), squares += entry * entry; }
};

// scan(f) goes through the lines once, and returns each line's peak and sum of squares of f(entry, line). Where the squares
// would leave float32's range, a second scan divides each line by a power of two near its peak.
template <class Scan>
TAE_INLINE LineSizes measure_lines(const Scan& scan) {
  const auto [peak, squares] = scan([](Floats entry, auto) { return entry; });
  const Floats nonzero_peak = peak == 0 ? splat(1.0f) : peak;
  if (all_below<float>(max(nonzero_peak, 1 / nonzero_peak), 0x1p40f)) return {peak, square_root(squares)};
  const Floats unit = min(Floats(Bits<float>(nonzero_peak) & 0x7f800000), splat(0x1p126f)), inverse = 1 / unit;
  const auto scaled = [&](Floats entry, auto line) {
    if constexpr (std::is_integral_v<decltype(line)>) return entry * inverse[line];
    else return entry * inverse;
  };
  return {peak, square_root(scan(scaled).squares) * unit};
}

// Stands in for a line's number where each lane of a vector belongs to a line of its own.
struct LinePerLane {};

// Measures a vector's worth of columns. entry(k) is their row k, for k below `depth`.
template <class Entry>
TAE_INLINE LineSizes measure_columns(Index depth, const Entry& entry) {
  return measure_lines([&](const auto& scaled) __attribute__((always_inline)) {
    PeakAndSquares even, odd;  // With one sum, each addition would wait for the last.
    for (Index k = 0; k + 1 < depth; k += 2) {
      even.add(scaled(entry(k), LinePerLane{}));
      odd.add(scaled(entry(k + 1), LinePerLane{}));
    }
    if (depth % 2) even.add(scaled(entry(depth - 1), LinePerLane{}));
    return PeakAndSquares{max(even.peak, odd.peak), even.squares + odd.squares};
  });
}

// Measures `rows` rows, at most one for each lane. entries(row, at, count) loads a vector from column `at` on.
template <class Entries>
TAE_INLINE LineSizes measure_rows(Index rows, Index depth, const Entries& entries) {
  return measure_lines([&](const auto& scaled) __attribute__((always_inline)) {
    Floats peaks[lanes<float>], squares[lanes<float>];
    for (Index first = 0; first < lanes<float>; first += 4) {
      PeakAndSquares sums[4];  // Four rows take turns, so that no addition waits for the last.
      along<float>(first < rows ? depth : 0, [&](Index at, Index count) __attribute__((always_inline)) {
        TAE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Index row = min(first + i, rows - 1);
          sums[i].add(scaled(entries(row, at, count), row));
        }
      });
      TAE_UNROLL
      for (int i = 0; i < 4; ++i) peaks[first + i] = sums[i].peak, squares[first + i] = sums[i].squares;
    }
    const auto larger = [](Floats x, Floats y) { return max(x, y); };
    return PeakAndSquares{reduce_each<float>(peaks, larger), sum_each<float>(squares)};
  });
}

// A line of `depth` entries becomes this many pairs. Pair k holds entries k and k + pairs_in(depth).
constexpr Index pairs_in(Index depth) { return (depth + 1) / 2; }

// Rounds `low` and `high`, each times `scale`, to the two halves of pairs.
TAE_INLINE Vec<Pair> round_to_pairs(Floats low, Floats high, Floats scale) {
  constexpr float rounder = 0x1.8p23f;  // Adding this leaves the nearest integer in the low bits.
  return Vec<Pair>((Bits<float>(low * scale + rounder) & 0xffff) | Bits<float>(high * scale + rounder) << 16);
}

// Rounds the columns of `measure_columns` to target[0], target[stride], and so on. Returns their steps.
template <class Entry>
TAE_INLINE Floats round_columns(Index depth, const Entry& entry, Vec<Pair>* target, Index stride) {
  const Floats steps = measure_columns(depth, entry).steps(), scale = 1 / steps;
  const Index pairs = pairs_in(depth);
  for (Index k = 0; k < depth / 2; ++k) target[k * stride] = round_to_pairs(entry(k), entry(k + pairs), scale);
  if (depth % 2) target[(pairs - 1) * stride] = round_to_pairs(entry(pairs - 1), Floats{}, scale);
  return steps;
}

// Rounds the rows of `measure_rows` to `target`, where they start `stride` vectors apart. Returns their steps.
template <class Entries>
TAE_INLINE Floats round_rows(Index rows, Index depth, const Entries& entries, Vec<Pair>* target, Index stride) {
  const Floats steps = measure_rows(rows, depth, entries).steps(), scales = 1 / steps;
  const Index pairs = pairs_in(depth);
  for (Index row = 0; row < rows; ++row, target += stride) {
    const Floats scale = splat(scales[row]);
    const auto round_vector = [&](Index at, Index low_count, Index high_count) __attribute__((always_inline)) {
      target[at / lanes<Pair>] =
          round_to_pairs(entries(row, at, low_count), entries(row, pairs + at, high_count), scale);
    };
    Index at = 0;
    for (; pairs + at + lanes<float> <= depth; at += lanes<float>) round_vector(at, lanes<float>, lanes<float>);
    if (at < pairs) round_vector(at, pairs - at, depth - pairs - at);
  }
  return steps;
}

// 1 / x, or 0 for a line of zeros, which has nothing to scale.
TAE_INLINE Floats inverse_or_zero(Floats x) { return x == 0 ? Floats{} : 1 / x; }

}  // namespace tae::TAE_INSTRUCTION_SET

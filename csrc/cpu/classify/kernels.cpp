// The text classifier's passes over memory, each of which would take torch several. Compiled for each instruction set.
#include "kernels.h"

#include "../threads.h"

namespace tae::TAE_INSTRUCTION_SET {
namespace {

using Floats = Vec<float>;
constexpr Index step = lanes<float>;

// A bijection in which every bit of the result depends on every bit of x: MurmurHash3's finaliser.
TAE_INLINE Bits<float> scrambled(Bits<float> x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

void dropout(const Dropout& call) {
  constexpr Index block = 1 << 14;
  const auto least = std::uint32_t(call.rate * 4294967296.0);
  const float scale = 1 / (1 - call.rate);
  Bits<float> lane;
  for (Index i = 0; i < step; ++i) lane[i] = i;
  parallel_for(call.threads, 0, ceil_div(call.count, block), [&](Index part) {
    for (Index i = part * block, end = min(i + block, call.count); i < end; i += step) {
      const auto places = lane + std::uint32_t(call.seed + i);
      const auto draws = scrambled(places * 0x9e3779b1u ^ std::uint32_t(call.seed >> 32));
      const Floats factor = draws >= least ? splat(scale) : Floats{};
      write(call.target + i, read<Floats>(call.source + i, end - i) * factor, end - i);
    }
  });
}

void prefetch_row(const float* row, Index width) {
  for (Index column = 0; column < width; column += 16) __builtin_prefetch(row + column, 1);
}

void update_rows(const RowUpdate& call) {
  constexpr Index held = 8, ahead = 2;  // vectors summed in registers at once; rows fetched before their turn
  const Index width = call.width, vectors = ceil_div(width, step);
  const Scratch<float> scratch(call.threads, ceil_div(vectors, held) * held);
  parallel_runs(call.threads, call.distinct, [&](Index begin, Index end, int thread) {
    Floats* const total = scratch[thread];
    for (Index i = begin; i < end; ++i) {
      const Term *first = call.terms + call.starts[i], *last = call.terms + call.starts[i + 1];
      if (i + ahead < end) {
        const Term& later = call.terms[call.starts[i + ahead]];
        prefetch_row(call.target + later.row * width, width), prefetch_row(call.matrix + later.source * width, width);
      }
      Floats squares{};
      for (Index column = 0; column < width; column += held * step) {
        Floats sums[held]{};
        for (const Term* term = first; term < last; ++term) {
          const float* source = call.matrix + term->source * width + column;
          TAE_UNROLL
          for (Index v = 0; v < held; ++v)
            sums[v] += term->weight * read<Floats>(source + v * step, width - column - v * step);
        }
        TAE_UNROLL
        for (Index v = 0; v < held; ++v) total[column / step + v] = sums[v], squares += sums[v] * sums[v];
      }
      float factor = 1;
      if (call.squares) {
        call.squares[first->row] += sum<float>(squares) / width;
        factor = -call.rate / (__builtin_sqrtf(call.squares[first->row]) + call.epsilon);
      }
      float* target = call.target + first->row * width;
      for (Index v = 0, left = width; v < vectors; ++v, left -= step, target += step)
        write(target, read<Floats>(target, left) + factor * total[v], left);
    }
  });
}

TAE_INLINE float dot(const float* x, const float* y, Index width) {
  Floats sums{};
  for (Index i = 0; i < width; i += step) sums += read<Floats>(x + i, width - i) * read<Floats>(y + i, width - i);
  return sum<float>(sums);
}

// Whole numbers give each logit an upper bound, from a quarter of the bytes. Only a label whose bound reaches the k-th
// best logit so far is computed exactly, so the result is that of computing them all.
void search(const Search& call) {
  struct Group { float step, slack; };
  const Index width = call.width, k = call.k;
  const float most = min(Index(32767), ((Index(1) << 31) - 1) / 128 / width);  // so that no sum overflows
  const Scratch<std::int16_t> rounded(call.groups, ceil_div(width, lanes<std::int16_t>));
  const Scratch<float> scratch(1, ceil_div(2 * call.groups, step));
  Group* const groups = reinterpret_cast<Group*>(scratch.scalars(0));
  for (Index g = 0; g < call.groups; ++g) {
    const float* x = call.features + g * width;
    float largest = 1e-30f, size = 0;
    for (Index i = 0; i < width; ++i) largest = max(largest, __builtin_fabsf(x[i])), size += __builtin_fabsf(x[i]);
    const float unit = largest / most;
    for (Index i = 0; i < width; ++i) rounded.scalars(g)[i] = std::int16_t(size < __builtin_inff() ? x[i] / unit : 0);
    // In a row's steps: its weights are off by a half at most, and are at most 127; the features are off by a unit.
    groups[g] = {unit, 0.51f * size + 127 * width * unit};
  }
  for (Index i = 0; i < call.threads * k; ++i) call.found[i] = {-__builtin_inff(), -1};
  parallel_runs(call.threads, call.labels, [&](Index begin, Index end, int thread) {
    Found* const best = call.found + thread * k;
    for (Index label = begin, g = begin % call.groups; label < end; ++label, g = g + 1 < call.groups ? g + 1 : 0) {
      const std::int8_t* row = call.rounded + label * width;
      const std::int16_t* x = rounded.scalars(g);
      std::int32_t product = 0;
      for (Index i = 0; i < width; ++i) product += std::int16_t(row[i]) * x[i];
      const float bound = call.steps[label] * (product * groups[g].step + groups[g].slack) + call.bias[label];
      if (bound < best[k - 1].logit) continue;
      const float logit = dot(call.weight + label * width, call.features + g * width, width) + call.bias[label];
      Index place = k;
      for (; place > 0 && (logit > best[place - 1].logit || best[place - 1].label < 0); --place)
        if (place < k) best[place] = best[place - 1];
      if (place < k) best[place] = {logit, label};
    }
  });
}

}  // namespace

const ClassifierKernels classifier_kernels = {dropout, update_rows, search};

}  // namespace tae::TAE_INSTRUCTION_SET

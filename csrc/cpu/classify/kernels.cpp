// Two steps of the classifier's training, each in one pass over memory where torch would take several. This file is
// compiled once for each instruction set.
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
  constexpr Index held = 8;   // This many vectors of a row are summed in registers at once.
  constexpr Index ahead = 2;  // A row is fetched this many turns before it is used.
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

}  // namespace

const ClassifierKernels classifier_kernels = {dropout, update_rows};

}  // namespace tae::TAE_INSTRUCTION_SET

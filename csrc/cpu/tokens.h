// Reading the tokens and rows of a batch. No kernel ever reads padding, or a row that no token uses.
#pragma once

#include "dtypes.h"
#include "threads.h"

namespace tae::TAE_INSTRUCTION_SET {

// `Batch` in kernels.h explains tokens, positions, slots and rows.
TAE_INLINE Index position_of(const Batch& batch, Index token) {
  return batch.position_of ? batch.position_of[token] : token;
}
TAE_INLINE Index slot_of(const Batch& batch, Index token) { return batch.slot_of ? batch.slot_of[token] : token; }
TAE_INLINE Index row_of(const Batch& batch, Index slot) { return batch.row_of ? batch.row_of[slot] : slot; }
TAE_INLINE const Use* first_use(const Batch& batch, Index slot) {
  return batch.uses + (batch.first_use ? batch.first_use[slot] : slot);
}

TAE_INLINE Index length_of(const Batch& batch, Index document) {
  return batch.starts[document + 1] - batch.starts[document];
}

// The offset of a slot's scores. With an index there is no padding, and without one a slot is a token, so in both cases
// a slot can stand in for a token here.
TAE_INLINE Index scores_at(const Batch& batch, Index slot) { return position_of(batch, slot) * batch.topics; }

template <class S>
TAE_INLINE const S* state_of(const Batch& batch, Index token) {
  return static_cast<const S*>(batch.values) + row_of(batch, slot_of(batch, token)) * batch.width;
}

// How many threads should work on so many rows. Waking the others takes longer than a few rows do.
TAE_INLINE int threads_for(const Batch& batch, Index rows) { return rows > Segment::capacity ? batch.threads : 1; }

inline Index document_of(const Batch& batch, Index token) {
  Index low = 0, high = batch.documents;  // starts[low] <= token < starts[high]
  while (high - low > 1) {
    const Index middle = (low + high) / 2;
    (batch.starts[middle] <= token ? low : high) = middle;
  }
  return low;
}

// Goes along a row of `size` numbers, and calls step(offset, count) for each vector, where `count` is how many of its
// lanes lie inside the row. Only in the last call is that not a constant.
template <class T, class Step>
TAE_INLINE void along(Index size, const Step& step) {
  Index offset = 0;
  for (; offset + lanes<T> <= size; offset += lanes<T>) step(offset, lanes<T>);
  if (offset < size) step(offset, size - offset);
}

// Like `along`, but calls step(chain, offset, count), where `chain` takes turns from 0 to 3. The caller keeps one sum
// for each chain, because with a single sum each addition would wait for the last.
template <class T, class Step>
TAE_INLINE void along_by_fours(Index size, const Step& step) {
  Index offset = 0;
  for (; offset + 4 * lanes<T> <= size; offset += 4 * lanes<T>) {
    TAE_UNROLL
    for (int chain = 0; chain < 4; ++chain) step(chain, offset + chain * lanes<T>, lanes<T>);
  }
  along<T>(size - offset, [&](Index at, Index count) __attribute__((always_inline)) { step(0, offset + at, count); });
}

template <class T>
TAE_INLINE T sum_of_four(const Vec<T>* chains) { return sum<T>((chains[0] + chains[1]) + (chains[2] + chains[3])); }

template <class S, class T = Wide<S>>
TAE_INLINE T mean(const S* x, Index size) {
  Vec<T> totals[4] = {};
  along_by_fours<T>(size, [&](int chain, Index at, Index count) { totals[chain] += load(x + at, count); });
  return sum_of_four<T>(totals) / T(size);
}

template <class S, class T>
TAE_INLINE T dot(const S* x, const T* y, Index size) {
  Vec<T> totals[4] = {};
  along_by_fours<T>(size, [&](int chain, Index at, Index count) {
    totals[chain] += load(x + at, count) * load(y + at, count);
  });
  return sum_of_four<T>(totals);
}

// Copies `size` numbers. The two dtypes must be the same, or one must be the other's wide dtype.
inline void copy_row(const void* source, Dtype from, void* target, Dtype to, Index size) {
  const auto copy = [size](const auto* source, auto* target) {
    along<float>(size, [=](Index at, Index count) { store(target + at, load(source + at, count), count); });
  };
  const float* const floats = static_cast<const float*>(source);
  if (from == to) std::memcpy(target, source, size * element_bytes(to));
  else if (to == Dtype::bfloat16) copy(floats, static_cast<BFloat16*>(target));
  else if (to == Dtype::float16) copy(floats, static_cast<Float16*>(target));
  else if (from == Dtype::bfloat16) copy(static_cast<const BFloat16*>(source), static_cast<float*>(target));
  else copy(static_cast<const Float16*>(source), static_cast<float*>(target));
}

// The address of the element at this offset in an array of this dtype.
TAE_INLINE char* element(const void* array, Dtype dtype, Index offset) {
  return static_cast<char*>(const_cast<void*>(array)) + offset * element_bytes(dtype);
}

inline void gather(const Batch& batch, const Block& to) {
  parallel_for(threads_for(batch, to.end - to.begin), to.begin, to.end, [&](Index slot) {
    copy_row(element(batch.values, batch.dtype, row_of(batch, slot) * batch.width), batch.dtype,
             element(to.block, to.block_dtype, (slot - to.begin) * batch.width), to.block_dtype, batch.width);
  });
}

inline void clear_unused(const Batch& batch, void* array, Index row_bytes) {
  parallel_for(threads_for(batch, batch.rows), 0, batch.slots + 1, [&](Index slot) {
    const Index begin = slot ? row_of(batch, slot - 1) + 1 : 0;
    const Index end = slot < batch.slots ? row_of(batch, slot) : batch.rows;
    if (begin < end) std::memset(static_cast<char*>(array) + begin * row_bytes, 0, (end - begin) * row_bytes);
  });
}

}  // namespace tae::TAE_INSTRUCTION_SET

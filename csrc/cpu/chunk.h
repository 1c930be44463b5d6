// Where a chunk's keys lie, and how they are copied to and from the array that the forward keeps for the backward.
#pragma once

#include "tokens.h"

namespace tae::TAE_INSTRUCTION_SET {

// The number of keys that the chunk holds for each slot.
TAE_INLINE Index columns_of(const Chunk& chunk) { return (chunk.per_topic ? chunk.topics : 1) * chunk.attention_dim; }

template <class S>
TAE_INLINE S* keys_of(const Chunk& chunk, Index slot) {
  return static_cast<S*>(chunk.keys) + (slot - chunk.begin) * columns_of(chunk);
}

// Where a slot's kept tanh starts for the chunk's topics. Only per-topic weights keep the tanh.
template <class S>
TAE_INLINE S* tanh_of(const Batch& batch, const Chunk& chunk, Index slot) {
  return static_cast<S*>(chunk.kept) + ((slot - chunk.begin) * batch.topics + chunk.first_topic) * chunk.attention_dim;
}

// Where a slot's kept keys lie. Only shared weights keep the keys, and they do so in the batch's dtype.
TAE_INLINE char* kept_of(const Batch& batch, const Chunk& chunk, Index slot) {
  return element(chunk.kept, batch.dtype, row_of(batch, slot) * chunk.attention_dim);
}

template <class S>
void keep_keys(const Batch& batch, const Chunk& chunk, Index slot) {
  copy_row(keys_of<S>(chunk, slot), chunk.key_dtype, kept_of(batch, chunk, slot), batch.dtype, columns_of(chunk));
}

template <class S>
void restore_keys(const Batch& batch, const Chunk& chunk, Index slot) {
  copy_row(kept_of(batch, chunk, slot), batch.dtype, keys_of<S>(chunk, slot), chunk.key_dtype, columns_of(chunk));
}

}  // namespace tae::TAE_INSTRUCTION_SET

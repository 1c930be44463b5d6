// Turns Python's `Tokens` into the lists that a `Batch` points to. It uses std::vector, so the kernels
// must not include it.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels.h"

namespace tae {

// The fields of `Tokens` in tae_fast/tokens.py.
struct Tokens {
  Index total;
  const void* offsets;
  const bool* real;
  const void* index;
  bool long_offsets, long_index;  // Whether each is int64 rather than int32.
};

class Layout {
  std::vector<Index> position_of, slot_of, row_of, starts, first_segment, first_use;
  std::vector<Segment> segments;
  std::vector<Use> uses;
  std::vector<Repeats> repeats;
  std::vector<Index> merged_into;  // For each original token, the merged token that it became.
  std::vector<double> parts;       // For each original token, its part in that merged token's weight.

 public:
  Batch batch;
  // Whether the offsets and the index are valid. Only copies of them are used, so they cannot go bad afterwards.
  const bool valid;

  // `sizes` has the fields of `Batch` up to `threads`.
  Layout(const Batch& sizes, const Tokens& tokens) : batch(sizes), valid(list_tokens(tokens) && list_slots(tokens)) {
    if (valid) list_segments();
  }
  Layout(const Layout&) = delete;

  // How many documents have all their scores once the slots before this one are scored.
  Index documents_before(Index slot) const {
    if (batch.slot_of) return slot == batch.slots ? batch.documents : 0;
    return std::upper_bound(starts.begin(), starts.end(), slot) - starts.begin() - 1;
  }

  // Where a chunk of at most `limit` slots should end. It ends with a document, unless that would halve it.
  Index chunk_end(Index begin, Index limit) const {
    const Index end = std::min(begin + limit, batch.slots);
    const Index aligned = batch.slot_of ? end : starts[documents_before(end)];
    return aligned > begin + limit / 2 ? aligned : end;
  }

  // Lists the tokens that use each slot. A counting sort keeps them in reading order, which fixes the order of sums.
  void list_uses() {
    uses.resize(batch.tokens);
    if (batch.slot_of) {
      first_use.assign(batch.slots + 2, 0);  // It is shifted by one while it serves as each slot's cursor.
      for (const Index slot : slot_of) ++first_use[slot + 2];
      std::partial_sum(first_use.begin(), first_use.end(), first_use.begin());
      batch.first_use = first_use.data();
    }
    for (Index document = 0; document < batch.documents; ++document)
      for (Index token = starts[document]; token < starts[document + 1]; ++token)
        uses[batch.slot_of ? first_use[slot_of[token] + 1]++ : token] = {token, document};
    batch.uses = uses.data();
  }

  // Turns the tokens of each document that use one row into one token. `score_bias` is by position, or null.
  template <class T>
  void merge_repeats(const T* score_bias) {
    const Index given = batch.tokens;
    merged_into.resize(given);
    if (batch.slot_of) merge_slots();
    else std::iota(merged_into.begin(), merged_into.end(), 0);
    repeats.assign(batch.tokens, {score_bias ? -INFINITY : 0, 0});
    batch.repeats = repeats.data(), batch.position_of = nullptr;
    if (!score_bias) {
      for (const Index token : merged_into) ++repeats[token].weight;
      return;
    }
    parts.resize(given);
    for (Index token = 0; token < given; ++token) {
      double& highest = repeats[merged_into[token]].bias;
      highest = std::max<double>(highest, score_bias[position(token)]);
    }
    for (Index token = 0; token < given; ++token) {
      Repeats& all = repeats[merged_into[token]];
      const double bias = score_bias[position(token)];
      all.weight += parts[token] = bias == all.bias ? 1 : std::exp(bias - all.bias);
    }
  }

  // Shares out the gradient of each merged token's bias among its original tokens. Padding is not written.
  template <class T>
  void split_gradient(const double* merged, T* grad_score_bias) const {
    for (Index token = 0; token < Index(merged_into.size()); ++token) {
      const Index into = merged_into[token];
      grad_score_bias[position(token)] = T(merged[into] * parts[token] / repeats[into].weight);
    }
  }

 private:
  Index position(Index token) const { return position_of.empty() ? token : position_of[token]; }

  // Merges each document's tokens that have the same slot. The loop has no branch, since none could be predicted.
  void merge_slots() {
    std::vector<Index> latest(batch.slots, -1);  // For each slot, the last merged token that uses it.
    Index token = 0, merged = 0;
    for (Index document = 0; document < batch.documents; ++document) {
      for (const Index first = merged, end = starts[document + 1]; token < end; ++token) {
        const Index slot = slot_of[token], is_new = latest[slot] < first;
        merged_into[token] = latest[slot] += (merged - latest[slot]) & -is_new;
        slot_of[merged] = slot, merged += is_new;
      }
      starts[document + 1] = merged;
    }
    slot_of.resize(batch.tokens = merged);
    segments.clear(), list_segments();
  }

  static std::vector<Index> copied(const void* numbers, bool is_long, Index count) {
    const auto copy = [&](auto* first) { return std::vector<Index>(first, first + count); };
    return is_long ? copy(static_cast<const std::int64_t*>(numbers)) : copy(static_cast<const std::int32_t*>(numbers));
  }

  bool list_tokens(const Tokens& tokens) {
    if (tokens.offsets) {
      starts = copied(tokens.offsets, tokens.long_offsets, batch.documents + 1);
      if (starts[0] != 0 || starts.back() != tokens.total) return false;
      if (!std::is_sorted(starts.begin(), starts.end())) return false;
    } else {
      const Index length = tokens.total / batch.documents;
      starts.resize(batch.documents + 1);
      if (tokens.real) position_of.reserve(tokens.total);
      for (Index document = 0; document < batch.documents; ++document) {
        for (Index position = document * length; tokens.real && position < (document + 1) * length; ++position)
          if (tokens.real[position]) position_of.push_back(position);
        starts[document + 1] = tokens.real ? Index(position_of.size()) : (document + 1) * length;
      }
    }
    batch.starts = starts.data();
    batch.slots = batch.tokens = starts.back();
    batch.row_of = batch.position_of = batch.tokens < tokens.total ? position_of.data() : nullptr;
    return true;
  }

  bool list_slots(const Tokens& tokens) {
    if (!tokens.index) return true;
    slot_of = copied(tokens.index, tokens.long_index, tokens.total);
    batch.slot_of = slot_of.data();
    std::vector<Index> slot_of_row(batch.rows);
    for (const Index row : slot_of) {
      if (row < 0 || row >= batch.rows) return false;
      slot_of_row[row] = 1;
    }
    batch.slots = std::accumulate(slot_of_row.begin(), slot_of_row.end(), Index(0));
    if (batch.slots == batch.rows) return true;
    row_of.reserve(batch.slots);
    for (Index row = 0; row < batch.rows; ++row)
      if (slot_of_row[row]) slot_of_row[row] = row_of.size(), row_of.push_back(row);
    for (Index& slot : slot_of) slot = slot_of_row[slot];
    batch.row_of = row_of.data();
    return true;
  }

  void list_segments() {
    segments.reserve(batch.documents + batch.tokens / Segment::capacity);
    first_segment.resize(batch.documents + 1);
    for (Index document = 0; document < batch.documents; ++document) {
      for (Index token = starts[document]; token < starts[document + 1]; token += Segment::capacity)
        segments.push_back({document, token, std::min(token + Segment::capacity, starts[document + 1])});
      first_segment[document + 1] = segments.size();
    }
    batch.segments = segments.data(), batch.first_segment = first_segment.data();
  }
};

}  // namespace tae

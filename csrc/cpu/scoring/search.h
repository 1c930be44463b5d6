// Finds a text's highest logits exactly, while computing only those whose upper bound leaves them a chance.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "buffer.h"

namespace tae {

// Keeps the k highest values that it is offered. Among equal values, the lower number wins.
class Highest {
 public:
  struct Entry {
    float value;
    Index number;
    bool operator<(const Entry& other) const { return value != other.value ? value > other.value : number < other.number; }
  };

  explicit Highest(Index k) : k(k) { heap.reserve(k + 1); }

  // No lower value can enter.
  float threshold() const { return Index(heap.size()) < k ? -std::numeric_limits<float>::infinity() : heap[0].value; }

  void offer(float value, Index number) {
    if (value < threshold()) return;
    heap.push_back({value, number});
    std::push_heap(heap.begin(), heap.end());
    if (Index(heap.size()) > k) std::pop_heap(heap.begin(), heap.end()), heap.pop_back();
  }

  // The entries, from the highest to the lowest. Nothing may be offered after this.
  const std::vector<Entry>& sorted() {
    std::sort_heap(heap.begin(), heap.end());
    return heap;
  }

 private:
  const Index k;
  std::vector<Entry> heap;  // The lowest is at the front.
};

// `bounds` are one text's, from `bound_logits`, and are overwritten. k is from 1 to the number of labels.
inline Highest highest_logits(const ScoringKernels& kernels, const Network& network, const float* features, float* bounds,
                              Index places, Index k) {
  const auto label_of = [&](Index place) { return label_at(place / widest, place % widest, network.groups); };

  // The labels with the highest bounds are likely to be the best, so their logits set a high threshold for the rest.
  Highest likeliest(k), best(k);
  for (Index place = 0; (place = kernels.find_reaching(bounds, place, places, likeliest.threshold())) < places; ++place)
    if (label_of(place) < network.labels) likeliest.offer(bounds[place], place);
  std::vector<Index> candidates;
  for (const Highest::Entry& entry : likeliest.sorted()) candidates.push_back(entry.number);
  const auto score_candidates = [&] {
    constexpr std::size_t ahead = 4;  // A row is fetched this many turns before it is used.
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      if (i + ahead < candidates.size()) prefetch_row(network.head, label_of(candidates[i + ahead]), network.width);
      const Index place = candidates[i], label = label_of(place);
      if (!(bounds[place] < best.threshold())) best.offer(kernels.logit(network, features, label), label);
      bounds[place] = -std::numeric_limits<float>::infinity();
    }
  };
  score_candidates();

  candidates.clear();
  const float least = std::max(std::numeric_limits<float>::lowest(), best.threshold());
  for (Index place = 0; (place = kernels.find_reaching(bounds, place, places, least)) < places; ++place)
    if (label_of(place) < network.labels) candidates.push_back(place);
  score_candidates();
  return best;
}

// One text's matched labels, in rising order. A label past the network's has no logit but its shift.
struct Boosts {
  const std::int32_t* labels = nullptr;
  const float *slopes = nullptr, *shifts = nullptr;
  Index count = 0;
};

// `highest_logits`, where a boosted label's logit z counts as max(z, slope * z + shift). No slope is negative, so a
// bound on z gives a bound on that.
inline Highest highest_boosted(const ScoringKernels& kernels, const Network& network, const float* features, float* bounds,
                               Index places, Index k, const Boosts& boosts) {
  if (!boosts.count) return highest_logits(kernels, network, features, bounds, places, k);
  const auto boosted = [&](Index i, float logit) { return std::max(logit, boosts.slopes[i] * logit + boosts.shifts[i]); };
  std::vector<float> boosted_bounds(boosts.count);
  for (Index i = 0; i < boosts.count; ++i) {
    const Index label = boosts.labels[i];
    boosted_bounds[i] = label < network.labels ? boosted(i, bounds[place_of(label, network.groups)]) : boosts.shifts[i];
  }

  Highest unboosted = highest_logits(kernels, network, features, bounds, places, k), best(k);
  const float least = unboosted.threshold();
  for (const Highest::Entry& entry : unboosted.sorted())
    if (!std::binary_search(boosts.labels, boosts.labels + boosts.count, entry.number)) best.offer(entry.value, entry.number);
  for (Index i = 0; i < boosts.count; ++i) {
    if (boosted_bounds[i] < std::max(least, best.threshold())) continue;
    const Index label = boosts.labels[i];
    best.offer(label < network.labels ? boosted(i, kernels.logit(network, features, label)) : boosts.shifts[i], label);
  }
  return best;
}

}  // namespace tae

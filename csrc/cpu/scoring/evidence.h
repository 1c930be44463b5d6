// The words that add most to a label's logit. This computes in one pass what `Ranker.reasons` and `strongest_tokens` do
// in classify/scoring.
#pragma once

#include <numeric>

#include "names.h"
#include "search.h"
#include "words.h"

namespace tae {

// Each entry is a word's first place in the text, and what the word adds to the logit.
using Evidence = std::vector<std::pair<Index, double>>;

// Shares what `match` adds to `logit` among the words that matched its name.
inline void add_match(const Names& names, const TextTerms& terms, const Match& match, float logit, Evidence& weights) {
  const float boost = match.slope * logit + match.shift - logit;
  if (!(boost > 0)) return;
  const auto matched = names.matched_words(terms, match.name);
  float cover = 0;
  for (const auto& [place, share] : matched) cover += share;
  for (const auto& [place, share] : matched) {
    const auto is_there = [place = place](const auto& entry) { return entry.first == place; };
    const auto entry = std::find_if(weights.begin(), weights.end(), is_there);
    if (entry == weights.end()) weights.emplace_back(place, boost * share / cover);  // The network does not know it.
    else entry->second += boost * share / cover;
  }
}

// Rounds a positive number to four significant digits, which is all that an answer shows.
inline double rounded(double weight) {
  double scale = 1;
  while (weight * scale < 1e3) scale *= 10;
  while (weight * scale >= 1e4 && scale > 1e-40) scale /= 10;
  return std::nearbyint(weight * scale) / scale;
}

// At most `most` entries, the strongest first. One is left out unless it exceeds `weakest` times the strongest.
inline Evidence strongest_of(const Evidence& weights, Index most, float weakest) {
  Highest best(most);
  for (const auto& [place, weight] : weights)
    if (float(weight) > 0) best.offer(weight, place);
  Evidence kept;
  for (const Highest::Entry& entry : best.sorted())
    if (kept.empty() || entry.value > weakest * kept[0].second) kept.emplace_back(entry.number, entry.value);
  for (auto& entry : kept) entry.second = rounded(entry.second);
  return kept;
}

}  // namespace tae

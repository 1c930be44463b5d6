// Finds the labels whose names a text holds. It computes what `Matcher.boosts` does in classify/scoring/names.py, and
// name_index.py beside that describes the arrays.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <vector>

#include "numbering.h"

namespace tae {

struct NameIndex {
  const char* terms;
  const std::int32_t *columns, *kinds, *offsets, *stems, *wholes, *posting_offsets, *postings;
  const float *idf, *name_idf, *shares, *min_covers, *damping, *floor, *mean_length;
  const struct Weights {
    float constant, cover, squared_cover, whole_cover, closeness, idf, name_idf, log_count, density, log_place, in_title;
  }* weights;
  Index term_bytes, names, stem_length, shortest_plural, close, title;
};

struct Match {
  std::int32_t column, name;
  float slope, shift;
};

// A set of small numbers, at one bit each, so that it stays in the fastest cache.
class Bits {
  std::vector<std::uint64_t> words;

 public:
  void reset(Index size) { words.assign(size / 64 + 1, 0); }
  void add(std::uint32_t number) { words[number / 64] |= std::uint64_t(1) << number % 64; }
  bool has(std::uint32_t number) const { return words[number / 64] >> number % 64 & 1; }

  // Replaces `numbers` by the members, in rising order.
  void list(std::vector<std::int32_t>& numbers) const {
    numbers.clear();
    for (std::size_t i = 0; i < words.size(); ++i)
      for (std::uint64_t rest = words[i]; rest; rest &= rest - 1) numbers.push_back(64 * i + __builtin_ctzll(rest));
  }
};

// One thread's scratch: what a text has of the names' terms.
struct TextTerms {
  struct Stem {
    std::int32_t term = -1, first_place = 0, count = 0;
    float worth[2] = {};  // By kind, the weighted sum of the features that belong to a word.
  };
  std::vector<Stem> table;  // A hash table, whose size is a power of two.
  std::vector<Stem*> found;
  Bits stems, wholes, tried;
  std::vector<std::int32_t> candidates;
  std::vector<std::pair<Index, Index>> words;  // Each word's stem and whole, as `for_terms` gives them.

  Stem& slot(std::int32_t term) {
    std::size_t place = std::uint64_t(term) * 0x9e3779b97f4a7c15 >> 32;
    while (table[place &= table.size() - 1].term != term && table[place].term >= 0) ++place;
    return table[place];
  }
};

class Names {
  static constexpr char separator = '\x1f';
  const NameIndex index;
  Numbering terms;

  template <class Body>
  static void for_words(std::string_view text, const Body& body) {
    for (std::size_t start = 0, end; start <= text.size(); start = end + 1) {
      end = std::min(text.find(separator, start), text.size());
      body(text.substr(start, end - start));
    }
  }

  // The first characters of a word in UTF-8.
  static std::string_view start_of(std::string_view word, Index characters) {
    std::size_t end = 0;
    for (; end < word.size(); ++end)
      if ((word[end] & 0xc0) != 0x80 && characters-- == 0) break;
    return word.substr(0, end);
  }

  void read(std::string_view text, TextTerms& seen) const {
    const Index length = std::count(text.begin(), text.end(), separator) + 1;
    std::size_t size = 2;
    while (size < 2 * std::size_t(std::min(length, terms.size()))) size *= 2;
    seen.table.assign(size, {}), seen.found.clear(), seen.words.clear();
    seen.stems.reset(terms.size()), seen.wholes.reset(terms.size());
    std::int32_t place = 0;
    for_terms(text, [&](Index stem, Index whole) {
      seen.words.emplace_back(stem, whole);
      if (whole >= 0) seen.wholes.add(whole);
      if (stem >= 0) {
        TextTerms::Stem& entry = seen.slot(stem);
        if (!entry.count++) entry.term = stem, entry.first_place = place, seen.found.push_back(&entry);
        seen.stems.add(stem);
      }
      ++place;
    });
    for (TextTerms::Stem* stem : seen.found) {
      const float count = stem->count, log_count = std::log(count), log_place = std::log(1.0f + stem->first_place);
      const float density = count / (count + 0.5f + 1.5f * length / *index.mean_length);
      for (const int kind : {0, 1}) {
        const NameIndex::Weights& weights = index.weights[kind];
        stem->worth[kind] = weights.idf * index.idf[stem->term] + weights.name_idf * index.name_idf[stem->term] +
                            weights.log_count * log_count + weights.density * density + weights.log_place * log_place +
                            weights.in_title * (stem->first_place < index.title);
      }
    }
  }

  // The weighted sum of a matched name's features.
  float worth_of(std::int32_t name, float cover, float whole_cover, TextTerms& text) const {
    const std::int32_t first = index.offsets[name], end = index.offsets[name + 1], kind = index.kinds[name];
    float of_words = 0, close_pairs = 0;
    const TextTerms::Stem* previous = nullptr;
    for (std::int32_t word = first; word < end; ++word) {
      const TextTerms::Stem* stem = text.stems.has(index.stems[word]) ? &text.slot(index.stems[word]) : nullptr;
      if (stem) of_words += index.shares[word] * stem->worth[kind];
      if (stem && previous) close_pairs += std::abs(stem->first_place - previous->first_place) <= index.close;
      previous = stem;
    }
    const NameIndex::Weights& weights = index.weights[kind];
    return weights.constant + cover * (weights.cover + cover * weights.squared_cover) +
           whole_cover * weights.whole_cover + close_pairs / std::max(end - first - 1, 1) * weights.closeness + of_words;
  }

 public:
  explicit Names(const NameIndex& index) : index(index) {
    const std::string_view all(index.terms, index.term_bytes);
    terms.reset(std::count(all.begin(), all.end(), separator) + 1);
    for_words(all, [&](std::string_view term) { terms.add(term); });
  }

  // Calls body(stem, whole) for each word of a `plain_text`, with the terms' numbers, or -1 where no name has the term.
  template <class Body>
  void for_terms(std::string_view text, const Body& body) const {
    if (text.empty()) return;
    for_words(text, [&](std::string_view whole) {
      if (start_of(whole, index.shortest_plural - 1).size() < whole.size() && whole.back() == 's') whole.remove_suffix(1);
      const std::string_view stem = start_of(whole, index.stem_length);
      const Index number = terms.find(stem);
      body(number, number < 0 || stem.size() == whole.size() ? number : terms.find(whole));
    });
  }

  // The matched labels of a `plain_text`, in rising order.
  std::vector<Match> match(std::string_view plain_text, TextTerms& text) const {
    read(plain_text, text);
    text.tried.reset(index.names);
    for (const TextTerms::Stem* stem : text.found)
      for (std::int32_t i = index.posting_offsets[stem->term]; i < index.posting_offsets[stem->term + 1]; ++i)
        text.tried.add(index.postings[i]);
    text.tried.list(text.candidates);
    return match_candidates(text);
  }

  // Those of `match` that belong to one of these labels, which may come in any order.
  std::vector<Match> match_labels(std::string_view plain_text, const std::vector<Index>& labels, TextTerms& text) const {
    read(plain_text, text);
    text.candidates.clear();
    for (const Index label : labels) {
      const auto [first, end] = std::equal_range(index.columns, index.columns + index.names, label);
      for (const std::int32_t* name = first; name < end; ++name) text.candidates.push_back(name - index.columns);
    }
    return match_candidates(text);
  }

  // The place and the share of each of the name's words that the text has. A whole word is preferred.
  std::vector<std::pair<Index, float>> matched_words(const TextTerms& text, std::int32_t name) const {
    std::vector<std::pair<Index, float>> found;
    for (std::int32_t word = index.offsets[name]; word < index.offsets[name + 1]; ++word) {
      if (!index.shares[word] || !text.stems.has(index.stems[word])) continue;
      const bool is_whole = text.wholes.has(index.wholes[word]);
      const auto fits = [&](const auto& terms) {
        return is_whole ? terms.second == index.wholes[word] : terms.first == index.stems[word];
      };
      found.emplace_back(std::find_if(text.words.begin(), text.words.end(), fits) - text.words.begin(), index.shares[word]);
    }
    return found;
  }

  float floor() const { return *index.floor; }

 private:
  // For each label among `text.candidates`, its name that matches best. A label's names must be neighbours.
  std::vector<Match> match_candidates(TextTerms& text) const {
    std::vector<Match> matches;
    float best = 0;  // The cover plus the whole cover of the last match, by which a label's names are compared.
    for (const std::int32_t name : text.candidates) {
      float cover = 0, whole_cover = 0;
      for (std::int32_t word = index.offsets[name]; word < index.offsets[name + 1]; ++word)
        cover += index.shares[word] * text.stems.has(index.stems[word]);
      if (cover < index.min_covers[index.kinds[name]]) continue;
      for (std::int32_t word = index.offsets[name]; word < index.offsets[name + 1]; ++word)
        whole_cover += index.shares[word] * text.wholes.has(index.wholes[word]);
      if (!matches.empty() && matches.back().column == index.columns[name]) {
        if (cover + whole_cover <= best) continue;
        matches.pop_back();
      }
      best = cover + whole_cover;
      const float slope = index.kinds[name] ? std::max(1 + *index.damping * cover, 0.0f) : 0;
      matches.push_back({index.columns[name], name, slope, worth_of(name, cover, whole_cover, text)});
    }

    // Kind 0 is a label without documents. Its logit is the floor plus what its match is worth, if that is positive.
    std::size_t kept = 0;
    for (Match match : matches) {
      if (!index.kinds[match.name] && match.shift <= 0) continue;
      if (!index.kinds[match.name]) match.shift += *index.floor;
      matches[kept++] = match;
    }
    matches.resize(kept);
    return matches;
  }
};

}  // namespace tae

// Finds the labels whose names a text holds. It computes what `Matcher.boosts` does in classify/scoring/names.py, and
// name_index.py beside that describes the arrays.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <vector>

#include "buffer.h"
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
  void add(std::uint32_t number, bool condition = true) { words[number / 64] |= std::uint64_t(condition) << number % 64; }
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
    std::int32_t term = 0, first_place = 0, count = 0;
    float worth[2] = {};  // By kind, the weighted sum of the features that belong to a word.
  };
  std::vector<std::string_view> spellings;     // Each word's stem and whole, in turn.
  std::vector<std::pair<Index, Index>> words;  // Each word's stem and whole as numbers, or -1 where no name has the term.
  Bits stems, wholes, tried;
  std::vector<Stem> found;     // The first stands for every stem that the text lacks.
  Buffer<std::int32_t> slots;  // By term, its place in `found`. Only those of `stems` are set.
  std::vector<std::int32_t> candidates;
};

// A text tries about a thousand names of a large vocabulary. The time goes into waiting for memory and into mispredicted
// branches, so the index is laid out again with a cache line for each name, and a word is judged without a branch.
class Names {
  static constexpr char separator = '\x1f';
  static constexpr int inline_words = 4;

  struct Word {
    std::int32_t stem, whole;
    float share;
  };
  struct alignas(64) Name {
    std::int32_t column, kind, first_word, length;
    Word words[inline_words];  // A shorter name is filled up with `no_term`, and a longer one goes on in the index.
  };
  struct Posting {
    std::int32_t name, needed;  // Without the stem `needed`, the name cannot reach its cover.
  };

  const NameIndex index;
  Numbering terms;
  std::int32_t no_term;  // No text has this term.
  Buffer<Name> names;
  std::vector<Posting> postings;

  Word word_at(std::int32_t place) const { return {index.stems[place], index.wholes[place], index.shares[place]}; }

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

  // A stem other than `listed` without which the name cannot reach its cover, or `listed` if there is none.
  std::int32_t needed_stem(std::int32_t name, std::int32_t listed) const {
    float total = 0;
    Word heaviest{listed, 0, 0};
    for (std::int32_t place = index.offsets[name]; place < index.offsets[name + 1]; ++place) {
      total += index.shares[place];
      if (index.stems[place] != listed && index.shares[place] > heaviest.share) heaviest = word_at(place);
    }
    return total - heaviest.share < index.min_covers[index.kinds[name]] ? heaviest.stem : listed;
  }

  void read(std::string_view plain_text, TextTerms& text) const {
    number_words(plain_text, text);
    text.stems.reset(no_term + 1), text.wholes.reset(no_term + 1), text.found.assign(1, {});
    std::int32_t* slots = text.slots.reserve(no_term + 1);
    slots[no_term] = 0;
    for (std::size_t place = 0; place < text.words.size(); ++place) {
      const auto [stem, whole] = text.words[place];
      if (whole >= 0) text.wholes.add(whole);
      if (stem < 0) continue;
      if (!text.stems.has(stem)) {
        text.stems.add(stem), slots[stem] = text.found.size();
        text.found.push_back({std::int32_t(stem), std::int32_t(place)});
        __builtin_prefetch(index.idf + stem), __builtin_prefetch(index.name_idf + stem);
        __builtin_prefetch(index.posting_offsets + stem);
      }
      ++text.found[slots[stem]].count;
    }
    for (auto stem = text.found.begin() + 1; stem < text.found.end(); ++stem) {
      __builtin_prefetch(postings.data() + index.posting_offsets[stem->term]);
      const float count = stem->count, log_count = std::log(count), log_place = std::log(1.0f + stem->first_place);
      const float density = count / (count + 0.5f + 1.5f * text.words.size() / *index.mean_length);
      for (const int kind : {0, 1}) {
        const NameIndex::Weights& weights = index.weights[kind];
        stem->worth[kind] = weights.idf * index.idf[stem->term] + weights.name_idf * index.name_idf[stem->term] +
                            weights.log_count * log_count + weights.density * density + weights.log_place * log_place +
                            weights.in_title * (stem->first_place < index.title);
      }
    }
  }

  struct Judged {
    float cover = 0, whole_cover = 0;
    float worth = 0;  // The weighted sum of all the features.
  };

  Judged judge(const Name& name, const TextTerms& text) const {
    Judged sums;
    int close_pairs = 0, previous_slot = 0;
    const auto add = [&](const Word& word) {
      const int is_present = text.stems.has(word.stem);
      const int slot = text.slots.data()[no_term + is_present * (word.stem - no_term)];
      const TextTerms::Stem& stem = text.found[slot];
      const bool is_close = std::abs(stem.first_place - text.found[previous_slot].first_place) <= index.close;
      sums.cover += word.share * is_present;
      sums.whole_cover += word.share * (is_present & text.wholes.has(word.whole));
      sums.worth += word.share * stem.worth[name.kind];
      close_pairs += is_present & (previous_slot != 0) & is_close;
      previous_slot = slot;
    };
    for (const Word& word : name.words) add(word);
    for (int word = inline_words; word < name.length; ++word) add(word_at(name.first_word + word));
    const NameIndex::Weights& weights = index.weights[name.kind];
    sums.worth += weights.constant + sums.cover * (weights.cover + sums.cover * weights.squared_cover) +
                  sums.whole_cover * weights.whole_cover + weights.closeness * close_pairs / std::max(name.length - 1, 1);
    return sums;
  }

  // For each label among `text.candidates`, its name that matches best. A label's names must be neighbours.
  std::vector<Match> match_candidates(const TextTerms& text) const {
    constexpr std::size_t ahead = 12;  // A name is fetched this many turns before it is judged.
    std::vector<Match> matches(text.candidates.size());
    std::size_t count = 0;
    std::int32_t last_column = -1;
    bool kept_last = false;  // Whether the best name so far of `last_column` is the last of the matches.
    float best = 0;          // That name's cover plus its whole cover, by which a label's names are compared.
    for (std::size_t i = 0; i < text.candidates.size(); ++i) {
      if (i + ahead < text.candidates.size()) __builtin_prefetch(names.data() + text.candidates[i + ahead]);
      const Name& name = names.data()[text.candidates[i]];
      const auto [cover, whole_cover, worth] = judge(name, text);
      if (cover < index.min_covers[name.kind]) continue;
      if (name.column == last_column) {
        if (cover + whole_cover <= best) continue;
        count -= kept_last;
      }
      // Kind 0 is a label without documents. Its logit is the floor plus what its match is worth, if that is positive.
      const float slope = name.kind * std::max(1 + *index.damping * cover, 0.0f);
      matches[count] = {name.column, text.candidates[i], slope, worth + (1 - name.kind) * *index.floor};
      last_column = name.column, best = cover + whole_cover, kept_last = name.kind | (worth > 0);
      count += kept_last;
    }
    matches.resize(count);
    return matches;
  }

 public:
  explicit Names(const NameIndex& index) : index(index), names(index.names) {
    const std::string_view all(index.terms, index.term_bytes);
    no_term = std::count(all.begin(), all.end(), separator) + 1;
    terms.reset(no_term);
    for_words(all, [&](std::string_view term) { terms.add(term); });
    for (Index number = 0; number < index.names; ++number) {
      Name& name = names.data()[number];
      name.column = index.columns[number], name.kind = index.kinds[number];
      name.first_word = index.offsets[number], name.length = index.offsets[number + 1] - name.first_word;
      for (int word = 0; word < inline_words; ++word)
        name.words[word] = word < name.length ? word_at(name.first_word + word) : Word{no_term, no_term, 0};
    }
    postings.resize(index.posting_offsets[no_term]);
    for (std::int32_t term = 0; term < no_term; ++term)
      for (std::int32_t i = index.posting_offsets[term]; i < index.posting_offsets[term + 1]; ++i)
        postings[i] = {index.postings[i], needed_stem(index.postings[i], term)};
  }

  // Fills `text.words` from a `plain_text`.
  void number_words(std::string_view plain_text, TextTerms& text) const {
    text.spellings.clear(), text.words.clear();
    if (plain_text.empty()) return;
    for_words(plain_text, [&](std::string_view whole) {
      if (!whole.empty() && whole.back() == 's' && start_of(whole, index.shortest_plural - 1).size() < whole.size())
        whole.remove_suffix(1);
      const std::string_view stem = start_of(whole, index.stem_length);
      text.spellings.push_back(stem), text.spellings.push_back(whole);
      terms.prefetch(stem);
      if (stem.size() < whole.size()) terms.prefetch(whole);
    });
    for (std::size_t i = 0; i < text.spellings.size(); i += 2) {
      const std::string_view stem = text.spellings[i], whole = text.spellings[i + 1];
      const Index number = terms.find(stem);
      text.words.emplace_back(number, number < 0 || stem.size() == whole.size() ? number : terms.find(whole));
    }
  }

  // The matched labels of a `plain_text`, in rising order.
  std::vector<Match> match(std::string_view plain_text, TextTerms& text) const {
    read(plain_text, text);
    text.tried.reset(index.names);
    for (auto stem = text.found.begin() + 1; stem < text.found.end(); ++stem)
      for (std::int32_t i = index.posting_offsets[stem->term]; i < index.posting_offsets[stem->term + 1]; ++i)
        text.tried.add(postings[i].name, text.stems.has(postings[i].needed));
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
};

}  // namespace tae

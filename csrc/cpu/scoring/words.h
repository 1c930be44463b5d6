// From a text's words to the tokens that are pooled. This mirrors data/vocabulary.py and data/documents.py of
// tae_fast/classify, which explain the rules.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <string>

#include "buffer.h"
#include "numbering.h"

namespace tae {

using Text = std::vector<std::string_view>;  // its words, in UTF-8

constexpr Index unknown_row = 1, first_word_row = 2;

struct WordRules {
  Index ngram_length, longest_word;  // in characters
  bool damp_repeats;
  Index leading_words;
  const float* prior;    // The weights of the four token features. It is null if the network has no word prior.
  const float* log_idf;  // [first_word_row + words], with a word prior
  Index title, opening;  // in words
};

// A text as its distinct words, with the scratch for reading it. A thread uses one for all its texts.
struct Bag {
  struct Word {
    Index first_place, count;
    bool known;  // The vocabulary has the word, or at least half of its n-grams.
  };
  std::vector<Word> words;
  std::vector<Token> tokens;  // one for each of `words`
  Index listed;               // how many of the text's words the vocabulary has, counting repeats

  Numbering numbering;
  std::vector<WeightedRow> rows;
  std::string marked;               // A word between two spaces, from which its n-grams are cut.
  std::vector<std::size_t> starts;  // The byte at which each character of `marked` starts, and its size.
  Buffer<float> keys;
  std::deque<Buffer<float>> uncached_states;
};

// The vocabulary. It computes the state of each of its words when that is first needed, and keeps it.
class Vocabulary {
  enum Status : std::uint8_t { absent, being_written, ready };

  const ScoringKernels& kernels;
  const Network& network;
  const WordRules rules;
  std::string spellings;  // The two tables point into it.
  Numbering words, ngrams;
  Buffer<float> states;  // [first_word_row + words, state_size]
  mutable std::vector<std::atomic<Status>> statuses;

  // Puts the rows that make up a word's vector into `bag.rows`. `row` is the word's own, or `unknown_row`.
  void spell(std::string_view word, Index row, Bag& bag) const {
    bag.rows.clear();
    if (row != unknown_row || !ngrams.size()) bag.rows.push_back({row, 1});
    if (!ngrams.size()) return;
    bag.starts.assign(1, 0);
    std::size_t end = 0;
    for (; end < word.size(); ++end) {
      if ((word[end] & 0xc0) == 0x80) continue;  // In UTF-8, such a byte continues a character.
      if (Index(bag.starts.size()) > rules.longest_word) break;
      bag.starts.push_back(1 + end);
    }
    bag.marked.assign(" ").append(word, 0, end).append(" ");
    bag.starts.insert(bag.starts.end(), {1 + end, 2 + end});
    const Index count = Index(bag.starts.size()) - rules.ngram_length;
    const auto ngram = [&](Index i) {
      return std::string_view(bag.marked).substr(bag.starts[i], bag.starts[i + rules.ngram_length] - bag.starts[i]);
    };
    for (Index i = 0; i < count; ++i) ngrams.prefetch(ngram(i));
    for (Index i = 0; i < count; ++i) {
      const Index found = ngrams.find(ngram(i));
      if (found >= 0) bag.rows.push_back({first_word_row + words.size() + found, float(1 / std::sqrt(count))});
    }
    // Any string has a few known n-grams by chance, so a word that is not in the vocabulary needs half of its own.
    if (row == unknown_row && 2 * Index(bag.rows.size()) < count) bag.rows.clear();
  }

  const float* compute(Bag& bag, float* state) const {
    float* keys = bag.keys.reserve(padded(network.attention_dim * (network.per_topic ? network.topics : 1)));
    for (const WeightedRow& term : bag.rows) prefetch_row(network.embedding, term.row, network.width);
    kernels.compute_state(network, bag.rows.data(), bag.rows.size(), keys, state);
    return state;
  }

  // Room for a state that lasts until the bag's next text.
  float* uncached(Bag& bag) const { return bag.uncached_states.emplace_back(state_size(network)).data(); }

  // No thread waits for another: one that finds a state half written computes a copy of its own.
  const float* state_of(Index row, Bag& bag) const {
    float* state = states.data() + row * state_size(network);
    Status status = statuses[row].load(std::memory_order_acquire);
    if (status == ready) return state;
    spell(row == unknown_row ? "" : words[row - first_word_row], row, bag);
    if (status != absent || !statuses[row].compare_exchange_strong(status, being_written))
      return compute(bag, uncached(bag));
    compute(bag, state);
    statuses[row].store(ready, std::memory_order_release);
    return state;
  }

  // The logarithm of a token's weight before any topic looks at it: its count, a damped count, or the learned prior
  // over its count, its inverse document frequency, its first place and whether that is in the title.
  float score_bias(Index row, const Bag::Word& word) const {
    const float log_count = word.count > 1 ? std::log(float(word.count)) : 0;
    if (!rules.damp_repeats) return log_count;
    if (!rules.prior) return std::log(std::rint(1 + log_count) + (word.first_place < rules.leading_words));
    return rules.prior[0] * std::log(1 + log_count) + rules.prior[1] * rules.log_idf[row] +
           rules.prior[2] * std::log(1 + float(word.first_place) / rules.opening) +
           rules.prior[3] * (word.first_place < rules.title);
  }

 public:
  // Neither list may repeat a string.
  Vocabulary(const ScoringKernels& kernels, const Network& network, const WordRules& rules, const Text& all_words,
             const Text& all_ngrams)
      : kernels(kernels), network(network), rules(rules), statuses(first_word_row + all_words.size()) {
    for (const Text* list : {&all_words, &all_ngrams})
      for (std::string_view string : *list) spellings += string;
    std::string_view rest = spellings;
    for (auto [table, list] : {std::pair(&words, &all_words), std::pair(&ngrams, &all_ngrams)}) {
      table->reset(list->size());
      for (std::string_view string : *list) {
        table->add(rest.substr(0, string.size()));
        rest.remove_prefix(string.size());
      }
    }
    states.reserve(statuses.size() * state_size(network));
  }

  void compute_all_states() const {
    Bag bag;
    for (Index row = unknown_row; row < first_word_row + words.size(); ++row) state_of(row, bag);
  }

  void read(const Text& text, Bag& bag) const {
    bag.words.clear(), bag.tokens.clear(), bag.uncached_states.clear(), bag.listed = 0;
    bag.numbering.reset(text.size());
    for (Index place = 0; place < Index(text.size()); ++place) {
      const Index number = bag.numbering.add(text[place]);
      if (number == Index(bag.words.size())) {
        bag.words.push_back({place, 0, true});
        words.prefetch(text[place]);
      }
      ++bag.words[number].count;
    }
    for (Index number = 0; number < bag.numbering.size(); ++number) {
      Bag::Word word = bag.words[number];
      const Index found = words.find(bag.numbering[number]), row = found < 0 ? unknown_row : first_word_row + found;
      if (found < 0) {
        spell(bag.numbering[number], row, bag);
        word.known = ngrams.size() && !bag.rows.empty();
      }
      if (rules.prior && !word.known) continue;
      const float* state = found < 0 && word.known ? compute(bag, uncached(bag)) : state_of(row, bag);
      prefetch(state, state_size(network) * sizeof(float));
      bag.words[bag.tokens.size()] = word;
      bag.tokens.push_back({state, score_bias(row, word)});
      bag.listed += found < 0 ? 0 : word.count;
    }
    bag.words.resize(bag.tokens.size());
  }
};

}  // namespace tae

// The module tae_fast._scoring, by which a trained Vanilla-TAE predicts. Only classify/scoring/native.py calls it: it
// is given the weights' addresses and sizes, and trusts them.
//
// It is apart from tae_fast._cpu because that module runs on torch's OpenMP runtime, and this one must load without
// torch. Its threads end with each call, so a process may fork at any time between calls.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <future>
#include <optional>

#include "../../gil.h"
#include "../../named.h"
#include "../dispatch.h"
#include "evidence.h"
#include "names.h"
#include "search.h"
#include "words.h"

namespace py = pybind11;

namespace tae {
namespace {

constexpr Index texts_at_once = 4;      // This many texts share one pass over the rounded head.
constexpr Index texts_per_thread = 16;  // Fewer texts would not repay starting a thread.

const auto runnable = TAE_RUNNABLE(scoring_kernels);

// The views point into the strings, so the caller must leave the list alone during the call.
Text view_of(const py::list& words) {
  Text text;
  text.reserve(words.size());
  for (const py::handle word : words) {
    Py_ssize_t size;
    const char* bytes = PyUnicode_AsUTF8AndSize(word.ptr(), &size);
    if (!bytes) throw py::error_already_set();
    text.emplace_back(bytes, size);
  }
  return text;
}

std::vector<Text> views_of(const py::list& texts) {
  std::vector<Text> views;
  for (const py::handle words : texts) views.push_back(view_of(words.cast<py::list>()));
  return views;
}

// One thread's scratch.
struct Workspace {
  Bag bag;
  Buffer<float> pooling, features, bounds, label_weights, contributions;
  Buffer<std::int8_t> codes;
  Buffer<FeatureScales> scales;
  TextTerms terms;
};

// A `Boosts` of classify/scoring/boosts.py.
class BoostArrays {
  template <class T>
  using Array = py::array_t<T, py::array::c_style>;
  Array<Index> offsets;
  Array<std::int32_t> columns;
  Array<float> slopes, shifts;

 public:
  BoostArrays(const py::tuple& given, Index texts) : offsets(given[0]), columns(given[1]), slopes(given[2]), shifts(given[3]) {
    if (offsets.size() != texts + 1) throw py::value_error("the boosts are for other texts");
  }

  Boosts of(Index text) const {
    const Index first = offsets.data()[text];
    return {columns.data() + first, slopes.data() + first, shifts.data() + first, offsets.data()[text + 1] - first};
  }
};

// Calls body(first, count, workspace) on each few texts, without Python's lock. No result depends on the thread.
template <class Body>
void for_texts(Index texts, Index threads, const Body& body) {
  const WithoutGil unlocked;
  std::atomic<Index> next{0};
  const auto work = [&] {
    Workspace workspace;
    for (Index first; (first = next.fetch_add(texts_at_once)) < texts;)
      body(first, std::min(texts_at_once, texts - first), workspace);
  };
  std::vector<std::future<void>> helpers;
  for (Index thread = 1; thread < std::min(threads, texts / texts_per_thread); ++thread)
    helpers.push_back(std::async(work));
  work();
  for (auto& helper : helpers) helper.get();
}

class Model {
  const ScoringKernels& kernels;
  const Network network;
  const Vocabulary vocabulary;
  const Index blocks, feature_size;  // The second is one text's count of features, with their padding.
  Buffer<std::uint32_t> codes;
  Buffer<BlockScales> scales;

  RoundedHead rounded_head() const { return {blocks, codes.data(), scales.data()}; }

  // Reads a text into the workspace's bag, and pools it into `features`.
  Pooled encode(const Text& text, Workspace& workspace, float* features) const {
    vocabulary.read(text, workspace.bag);
    const Index count = workspace.bag.tokens.size(), attention = count * padded(network.topics);
    Pooled pooled;
    pooled.attention = workspace.pooling.reserve(attention + count + state_size(network) + network.groups + padded(network.gate_dim));
    pooled.shares = pooled.attention + attention;
    pooled.gate = pooled.shares + count;
    pooled.scales = pooled.gate + state_size(network);
    pooled.scratch = pooled.scales + network.groups;
    pooled.features = features;
    kernels.pool(network, workspace.bag.tokens.data(), count, pooled);
    return pooled;
  }

  // Writes what each token of the workspace's bag adds to the label's logit.
  void contribute(const Pooled& pooled, Index label, Workspace& workspace, float* contributions) const {
    const std::vector<Token>& tokens = workspace.bag.tokens;
    float* label_weights = workspace.label_weights.reserve(padded(network.width));
    kernels.contribute(network, tokens.data(), tokens.size(), pooled, label, label_weights, contributions);
  }

 public:
  Model(const ScoringKernels& kernels, const Network& given, const WordRules& rules, const Text& words, const Text& ngrams)
      : kernels(kernels),
        network(given),
        vocabulary(kernels, network, rules, words, ngrams),
        blocks(padded((network.labels + network.groups - 1) / network.groups) / widest * network.groups),
        feature_size(network.groups * padded(network.width)),
        codes(blocks * packed_codes(network.width) * widest),
        scales(blocks) {
    kernels.round_head(network, rounded_head());
  }

  void prepare() const { vocabulary.compute_all_states(); }

  // Returns the features, [texts, groups, padded D], and each text's count of listed words.
  py::tuple features(const py::list& given, Index threads) const {
    const std::vector<Text> texts = views_of(given);
    py::array_t<float> result({Index(texts.size()), network.groups, padded(network.width)});
    std::vector<Index> listed(texts.size());
    float* all = result.mutable_data();
    for_texts(texts.size(), threads, [&](Index first, Index count, Workspace& workspace) {
      for (Index text = first; text < first + count; ++text) {
        encode(texts[text], workspace, all + text * feature_size);
        listed[text] = workspace.bag.listed;
      }
    });
    return py::make_tuple(result, listed);
  }

  // Returns the k highest logits and their labels, both [texts, k], and each text's count of listed words.
  py::tuple top(const py::list& given, Index k, Index threads, const std::optional<py::tuple>& boosted) const {
    if (k < 1 || k > network.labels) throw py::value_error("k must be from 1 to the number of labels");
    const std::vector<Text> texts = views_of(given);
    std::optional<BoostArrays> boosts;
    if (boosted) boosts.emplace(*boosted, texts.size());
    py::array_t<float> logits({Index(texts.size()), k});
    py::array_t<Index> labels({Index(texts.size()), k});
    std::vector<Index> listed(texts.size());
    float* all_logits = logits.mutable_data();
    Index* all_labels = labels.mutable_data();
    for_texts(texts.size(), threads, [&](Index first, Index count, Workspace& workspace) {
      const Index places = blocks * widest, rows = count * network.groups;
      float* features = workspace.features.reserve(count * feature_size);
      for (Index i = 0; i < count; ++i) {
        encode(texts[first + i], workspace, features + i * feature_size);
        listed[first + i] = workspace.bag.listed;
      }
      const Bounding call{count, features, workspace.codes.reserve(rows * 8 * packed_codes(network.width)),
                          workspace.scales.reserve(rows), workspace.bounds.reserve(count * places)};
      kernels.bound_logits(network, rounded_head(), call);
      for (Index i = 0; i < count; ++i) {
        Highest best = highest_boosted(kernels, network, features + i * feature_size, call.bounds + i * places, places, k,
                                       boosts ? boosts->of(first + i) : Boosts{});
        Index out = (first + i) * k;
        for (const Highest::Entry& entry : best.sorted()) all_logits[out] = entry.value, all_labels[out++] = entry.number;
      }
    });
    return py::make_tuple(logits, labels, listed);
  }

  // Returns the `Evidence` for each of each text's labels. With `names`, `plain_texts` are those of `boosts_of`.
  std::vector<std::vector<Evidence>> strongest(const py::list& given, const std::vector<std::vector<Index>>& labels,
                                               Index most, float weakest, Index threads, const Names* names,
                                               const std::vector<std::string_view>& plain_texts) const {
    const std::vector<Text> texts = views_of(given);
    if (most < 1 || labels.size() != texts.size() || (names && plain_texts.size() != texts.size()))
      throw py::value_error("the labels or the names' texts do not fit the texts");
    std::vector<std::vector<Evidence>> found(texts.size());
    for_texts(texts.size(), threads, [&](Index first, Index count, Workspace& workspace) {
      Evidence weights;
      for (Index text = first; text < first + count; ++text) {
        const Pooled pooled = encode(texts[text], workspace, workspace.features.reserve(feature_size));
        std::vector<Match> matches;
        if (names) matches = names->match_labels(plain_texts[text], labels[text], workspace.terms);
        for (const Index label : labels[text]) {
          const Bag& bag = workspace.bag;
          float logit = names ? names->floor() : 0;
          weights.clear();
          if (label >= 0 && label < network.labels) {  // Any other label has only its name.
            float* contributions = workspace.contributions.reserve(bag.tokens.size());
            contribute(pooled, label, workspace, contributions);
            logit = std::accumulate(contributions, contributions + bag.tokens.size(), network.bias[label]);
            for (std::size_t t = 0; t < bag.tokens.size(); ++t)
              if (bag.words[t].known) weights.emplace_back(bag.words[t].first_place, contributions[t]);
          }
          const auto match = std::find_if(matches.begin(), matches.end(), [&](Match m) { return m.column == label; });
          if (match != matches.end()) add_match(*names, workspace.terms, *match, logit, weights);
          found[text].push_back(strongest_of(weights, most, weakest));
        }
      }
    });
    return found;
  }

  // For a text with U tokens, returns each token's first place and whether its word is known, both [U], what it adds to
  // each of these labels' logits, [labels, U], and its attention, [N, U].
  py::tuple reasons(const py::list& words, const std::vector<Index>& labels) const {
    for (const Index label : labels)
      if (label < 0 || label >= network.labels) throw py::index_error("there is no such label");
    const Text text = view_of(words);
    Workspace workspace;
    const Pooled pooled = encode(text, workspace, workspace.features.reserve(feature_size));
    const Bag& bag = workspace.bag;
    const Index count = bag.tokens.size();
    py::array_t<Index> places(count);
    py::array_t<bool> known(count);
    py::array_t<float> contributions({Index(labels.size()), count}), attention({network.topics, count});
    float* weights = attention.mutable_data();
    for (Index t = 0; t < count; ++t) {
      places.mutable_data()[t] = bag.words[t].first_place, known.mutable_data()[t] = bag.words[t].known;
      for (Index topic = 0; topic < network.topics; ++topic)
        weights[topic * count + t] = pooled.attention[t * padded(network.topics) + topic];
    }
    for (std::size_t i = 0; i < labels.size(); ++i)
      contribute(pooled, labels[i], workspace, contributions.mutable_data() + i * count);
    return py::make_tuple(places, known, contributions, attention);
  }
};

Table table_of(const py::array& matrix) { return {matrix.data(), matrix.itemsize() == 2}; }

Model* make_model(const std::string& instruction_set, const py::list& words, const py::list& ngrams,
                  const py::array& embedding, const py::array& head, const py::kwargs& keywords) {
  Named named(keywords);
  struct : Network, WordRules {} call;
#define FIELD(name) TAE_READ(named, call, name)
  FIELD(width), FIELD(topics), FIELD(attention_dim), FIELD(gate_dim), FIELD(labels), FIELD(groups);
  FIELD(per_topic), FIELD(topic_head), FIELD(feature_gate);
  FIELD(queries), FIELD(key_weight), FIELD(score_weight), FIELD(gate_down), FIELD(gate_up);
  FIELD(mean), FIELD(epsilon), FIELD(bias);
  FIELD(ngram_length), FIELD(longest_word), FIELD(damp_repeats), FIELD(leading_words);
  FIELD(prior), FIELD(log_idf), FIELD(title), FIELD(opening);
#undef FIELD
  named.finish();
  call.embedding = table_of(embedding), call.head = table_of(head);
  return new Model(runnable[instruction_set], call, call, view_of(words), view_of(ngrams));
}

Names* make_names(const py::kwargs& keywords) {
  Named named(keywords);
  NameIndex index;
#define FIELD(name) TAE_READ(named, index, name)
  FIELD(terms), FIELD(idf), FIELD(name_idf), FIELD(columns), FIELD(kinds), FIELD(offsets), FIELD(stems), FIELD(wholes);
  FIELD(shares), FIELD(posting_offsets), FIELD(postings), FIELD(min_covers), FIELD(weights), FIELD(damping);
  FIELD(floor), FIELD(mean_length), FIELD(term_bytes), FIELD(names);
  FIELD(stem_length), FIELD(shortest_plural), FIELD(close), FIELD(title);
#undef FIELD
  named.finish();
  return new Names(index);
}

// Returns the fields of a `Boosts`. Each text is the UTF-8 of a `plain_text`.
py::tuple boosts_of(const Names& names, const std::vector<std::string_view>& texts, Index threads) {
  std::vector<std::vector<Match>> found(texts.size());
  for_texts(texts.size(), threads, [&](Index first, Index count, Workspace& workspace) {
    for (Index text = first; text < first + count; ++text) found[text] = names.match(texts[text], workspace.terms);
  });
  py::array_t<Index> offsets(texts.size() + 1);
  Index total = offsets.mutable_data()[0] = 0;
  for (std::size_t text = 0; text < texts.size(); ++text) offsets.mutable_data()[text + 1] = total += found[text].size();
  const auto field = [&](auto Match::* member) {
    using T = std::decay_t<decltype(Match().*member)>;
    py::array_t<T> values(total);
    T* next = values.mutable_data();
    for (const std::vector<Match>& matches : found)
      for (const Match& match : matches) *next++ = match.*member;
    return values;
  };
  return py::make_tuple(offsets, field(&Match::column), field(&Match::slope), field(&Match::shift), field(&Match::name));
}

// Returns the number of each word's stem, and of each word's whole.
py::tuple terms_of(const Names& names, std::string_view text) {
  std::vector<Index> stems, wholes;
  TextTerms terms;
  names.number_words(text, terms);
  for (const auto& [stem, whole] : terms.words) stems.push_back(stem), wholes.push_back(whole);
  return py::make_tuple(stems, wholes);
}

}  // namespace

PYBIND11_MODULE(_scoring, module) {
  module.def("instruction_sets", [] { return runnable.names(); });
  py::class_<Model>(module, "Model", py::module_local())
      .def(py::init(&make_model))
      .def("prepare", &Model::prepare, py::call_guard<WithoutGil>())
      .def("features", &Model::features)
      .def("top", &Model::top)
      .def("strongest", &Model::strongest)
      .def("reasons", &Model::reasons);
  py::class_<Names>(module, "Names", py::module_local())
      .def(py::init(&make_names))
      .def("boosts", &boosts_of)
      .def("terms", &terms_of);
}

}  // namespace tae

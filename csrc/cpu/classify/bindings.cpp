// The module tae_fast._cpu.classify. It takes addresses and sizes and trusts them: only classify/native.py calls it.
#include <pybind11/pybind11.h>

#include <numeric>
#include <string>
#include <vector>

#include "../../gil.h"
#include "../../named.h"
#include "../dispatch.h"
#include "kernels.h"

namespace py = pybind11;

namespace tae {
namespace {

const auto runnable = TAE_RUNNABLE(classifier_kernels);

// The terms of a `RowUpdate` as Python gives them: three arrays, not yet sorted.
struct Terms {
  const std::int64_t *rows, *sources;
  const float* weights;
  Index count;
};

// A stable radix sort, so that a row's terms are always summed in the order in which they were given.
std::vector<Term> sorted_by_row(const Terms& given) {
  constexpr int bits = 11, digits = 1 << bits;
  std::vector<Term> terms(given.count), next(given.count);
  std::uint64_t used = 0;
  for (Index i = 0; i < given.count; ++i) {
    terms[i] = {std::uint32_t(given.rows[i]), std::uint32_t(given.sources[i]), given.weights[i]};
    used |= terms[i].row;
  }
  for (int shift = 0; used >> shift; shift += bits, terms.swap(next)) {
    Index places[digits + 1]{};
    for (const Term& term : terms) ++places[(term.row >> shift) % digits + 1];
    std::partial_sum(places, places + digits, places);
    for (const Term& term : terms) next[places[(term.row >> shift) % digits]++] = term;
  }
  return terms;
}

#define FIELD(name) TAE_READ(named, call, name)

void dropout(const std::string& instruction_set, const py::kwargs& keywords) {
  Named named(keywords);
  Dropout call;
  FIELD(source), FIELD(target), FIELD(count), FIELD(rate), FIELD(seed), FIELD(threads), named.finish();
  const WithoutGil unlocked;
  runnable[instruction_set].dropout(call);
}

void update_rows(const std::string& instruction_set, const py::kwargs& keywords) {
  Named named(keywords);
  struct : Terms, RowUpdate {} call;
  FIELD(rows), FIELD(sources), FIELD(weights), FIELD(count), FIELD(width), FIELD(matrix), FIELD(target);
  FIELD(squares), FIELD(rate), FIELD(epsilon), FIELD(threads), named.finish();
  const WithoutGil unlocked;
  const std::vector<Term> terms = sorted_by_row(call);
  std::vector<Index> starts;
  for (Index i = 0; i <= call.count; ++i)
    if (i == 0 || i == call.count || terms[i].row != terms[i - 1].row) starts.push_back(i);
  call.terms = terms.data(), call.starts = starts.data(), call.distinct = starts.size() - 1;
  runnable[instruction_set].update_rows(call);
}

#undef FIELD

}  // namespace

void bind_classifier(py::module_ module) {
  module.def("dropout", dropout);
  module.def("update_rows", update_rows);
}

}  // namespace tae

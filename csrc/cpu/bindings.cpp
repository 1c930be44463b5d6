// The module tae_fast._cpu. It takes addresses and sizes and trusts them: only tae_fast/backends/cpu*.py call it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "../gil.h"
#include "../named.h"
#include "dispatch.h"
#include "layout.h"

namespace py = pybind11;

namespace tae {
namespace {

const auto runnable = TAE_RUNNABLE(kernels);

// Whether the processor has instructions that multiply bfloat16.
bool multiplies_bfloat16() {
#if defined(__x86_64__) && (defined(__clang__) || __GNUC__ >= 11)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// Whether the processor has Intel's matrix units for bfloat16. Not every compiler's __builtin_cpu_supports knows them.
bool has_amx() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 22 & 1);
#else
  return false;
#endif
}

// Whether this build of the kernels can multiply in 16-bit integers here, and gains by it. With AVX-512 that takes
// VNNI. With AVX2 it takes two integer multipliers, which Intel's cores have had since Skylake and AMD's since Zen 3.
bool integers_are_faster([[maybe_unused]] const std::string& instruction_set) {
#if defined(__x86_64__)
  if (instruction_set == "avx512") return __builtin_cpu_supports("avx512vnni");
  const bool old_intel = __builtin_cpu_is("haswell") || __builtin_cpu_is("broadwell");
  const bool old_amd = __builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h");
  const bool known_maker = __builtin_cpu_is("intel") || __builtin_cpu_is("amd");
  return instruction_set == "avx2" && known_maker && !old_intel && !old_amd;
#else
  return false;
#endif
}

bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool is_zen5_or_later() {
#if defined(__x86_64__) && (defined(__clang__) || __GNUC__ >= 11)
  return is_amd() && __builtin_cpu_supports("avx512vp2intersect");  // Zen 4 lacks this extension.
#else
  return false;
#endif
}

// Asks Linux to back an untouched buffer with huge pages, where it leaves that to the program. A refusal does no harm.
void advise_huge_pages([[maybe_unused]] std::uintptr_t address, [[maybe_unused]] std::uintptr_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t page = 1 << 21;
  const std::uintptr_t begin = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// These structures give a keyword to arguments that the kernels take on their own.
struct Scores {
  void* scores;
};
struct ScoreBias {
  const void* score_bias;
};
struct GradScoreBias {
  void* grad_score_bias;
};
struct GradValues {
  void* grad_values;
};
struct ByRow {
  void* array;
  Index row_bytes;
};

// Each `fill` reads a structure's fields from the keywords of the same names.
#define FIELD(name) TAE_READ(named, x, name)
void fill(Named& named, Batch& x) {
  FIELD(dtype), FIELD(values), FIELD(rows), FIELD(width), FIELD(documents), FIELD(topics), FIELD(threads);
}
void fill(Named& named, Tokens& x) {
  FIELD(total), FIELD(offsets), FIELD(real), FIELD(index), FIELD(long_offsets), FIELD(long_index);
}
void fill(Named& named, Chunk& x) {
  FIELD(key_dtype), FIELD(keys), FIELD(begin), FIELD(end), FIELD(first_topic), FIELD(topics), FIELD(attention_dim);
  FIELD(per_topic), FIELD(queries), FIELD(score_weight), FIELD(kept);
}
void fill(Named& named, Gate& x) { FIELD(gate_down), FIELD(gate_up), FIELD(gate_dim), FIELD(feature_gate); }
void fill(Named& named, Encoding& x) {
  fill(named, static_cast<Gate&>(x));
  FIELD(score_bias), FIELD(scores), FIELD(attention), FIELD(summary), FIELD(output);
}
void fill(Named& named, GateGradients& x) {
  FIELD(summary), FIELD(grad_summary), FIELD(grad_output);
  FIELD(grad_logits), FIELD(bottleneck), FIELD(grad_bottleneck);
}
void fill(Named& named, Upstream& x) { FIELD(attention), FIELD(grad_attention), FIELD(grad_score_bias); }
void fill(Named& named, ScoreGradients& x) { FIELD(grad_scores), FIELD(grad_queries), FIELD(grad_score_weight); }
void fill(Named& named, Block& x) { FIELD(begin), FIELD(end), FIELD(block), FIELD(block_dtype); }
void fill(Named& named, TopicVectors& x) { FIELD(scores), FIELD(attention), FIELD(vectors); }
void fill(Named& named, VectorGradients& x) {
  FIELD(attention), FIELD(grad_vectors), FIELD(grad_scores), FIELD(grad_values);
}
void fill(Named& named, Projection& x) {
  FIELD(begin), FIELD(end), FIELD(columns), FIELD(keys), FIELD(weight), FIELD(integers);
}
void fill(Named& named, StateGradients& x) { FIELD(grad_states), FIELD(add); }
void fill(Named& named, Scores& x) { FIELD(scores); }
void fill(Named& named, ScoreBias& x) { FIELD(score_bias); }
void fill(Named& named, GradScoreBias& x) { FIELD(grad_score_bias); }
void fill(Named& named, GradValues& x) { FIELD(grad_values); }
void fill(Named& named, ByRow& x) { FIELD(array), FIELD(row_bytes); }
#undef FIELD

// Fills these structures from the keywords. A keyword that is missing or left over raises TypeError.
template <class... Structures>
std::tuple<Structures...> parse(const py::kwargs& keywords) {
  Named named(keywords);
  std::tuple<Structures...> structures{};
  (fill(named, std::get<Structures>(structures)), ...);
  named.finish();
  return structures;
}

// Python's `Batch`: one call's tokens, the kernels that work on them, and what one kernel leaves for the next.
struct Work : Layout {
  const Kernels& kernels;
  Index pooled = 0;  // The documents before this one are finished.
  Upstream upstream{};
  std::vector<std::unique_ptr<char[]>> arrays;  // These own the memory that `upstream` points to.
  VectorGradients of_vectors{};
  std::vector<double> grad_bias;  // This owns the memory of `of_vectors.grad_bias`.
  void* grad_score_bias = nullptr;

  Work(const Kernels& kernels, const Batch& sizes, const Tokens& tokens) : Layout(sizes, tokens), kernels(kernels) {}

  // The batch with each slot's uses, which are listed when they are first needed.
  const Batch& with_uses() {
    if (!batch.uses) list_uses();
    return batch;
  }

  void gather(Block block) { kernels.gather(batch, block); }
  Index project(Projection call) { return kernels.project(batch, call); }
  void project_backward(Projection call, StateGradients to) { kernels.project_backward(batch, call, to); }
  void add_weight_gradient(Projection call) { kernels.add_weight_gradient(batch, call); }
  // Chunks must come in the order of their slots, and within a chunk in the order of their topics.
  void encode(Chunk chunk, Encoding encoding) {
    const Index first = pooled;
    if (chunk.first_topic + chunk.topics == batch.topics) pooled = documents_before(chunk.end);
    kernels.encode(batch, chunk, first, pooled, encoding);
  }
  // This is the first step of the output's backward. The later steps take `upstream` from here.
  void gate_backward(Gate gate, GateGradients gradients, Upstream given) {
    const Index gated = gate.feature_gate ? batch.width : batch.topics, bytes = batch.dtype == Dtype::float64 ? 8 : 4;
    const auto wide = [&](Index count) { return arrays.emplace_back(new char[count * bytes]).get(); };
    upstream = given;
    upstream.feature_gate = gate.feature_gate;
    upstream.grad_pooled = wide(batch.documents * batch.width);
    upstream.token_terms = wide(batch.tokens * 2);
    upstream.expected = wide(batch.documents * 3 * 2 * batch.topics);
    upstream.gate = wide(batch.documents * gated);
    upstream.grad_summary = wide(batch.documents * gated);
    kernels.gate_backward(batch, gate, gradients, upstream);
  }
  void pool_backward(Block block) { kernels.pool_backward(with_uses(), upstream, block); }
  void score_backward(Chunk chunk, ScoreGradients gradients) { kernels.score_backward(batch, chunk, gradients); }
  void scatter(Block block, GradValues to) { kernels.scatter(with_uses(), upstream, block, to.grad_values); }
  void clear_unused(ByRow rows) { kernels.clear_unused(batch, rows.array, rows.row_bytes); }

  // The topic vectors' forward and backward both start with this.
  void merge(ScoreBias given) {
    if (batch.dtype == Dtype::float64) merge_repeats(static_cast<const double*>(given.score_bias));
    else merge_repeats(static_cast<const float*>(given.score_bias));
  }
  void score(Chunk chunk, Scores to) { kernels.score(batch, chunk, to.scores); }
  void topic_vectors(TopicVectors call) { kernels.topic_vectors(batch, call); }
  // This is the first step of the topic vectors' backward. The later steps take `of_vectors` from here.
  void topic_vectors_backward(VectorGradients given, GradScoreBias to) {
    of_vectors = given, grad_score_bias = to.grad_score_bias;
    if (grad_score_bias) grad_bias.resize(batch.tokens), of_vectors.grad_bias = grad_bias.data();
    kernels.topic_vectors_backward(with_uses(), of_vectors);
  }
  void sum_by_slot(Block block) {
    kernels.sum_by_slot(batch, of_vectors, block);
    if (!grad_score_bias || block.end < batch.slots) return;
    if (batch.dtype == Dtype::float64) split_gradient(grad_bias.data(), static_cast<double*>(grad_score_bias));
    else split_gradient(grad_bias.data(), static_cast<float*>(grad_score_bias));
  }
  void add_rows(Block block, GradValues to) { kernels.add_rows(batch, block, to.grad_values); }
};

// Wraps a method so that it takes its structures' fields as keywords, and runs without the GIL.
template <class Result, class... Structures>
auto by_keyword(Result (Work::*method)(Structures...)) {
  return [method](Work& work, const py::kwargs& keywords) {
    const auto structures = parse<Structures...>(keywords);
    const WithoutGil unlocked;
    return (work.*method)(std::get<Structures>(structures)...);
  };
}

}  // namespace

void bind_classifier(py::module_ module);  // It is defined in classify/bindings.cpp.

PYBIND11_MODULE(_cpu, module) {
  bind_classifier(module.def_submodule("classify"));
  export_dtypes(module);
  module.def("instruction_sets", [] { return runnable.names(); });
  module.def("multiplies_bfloat16", multiplies_bfloat16);
  module.def("has_amx", has_amx);
  module.def("integers_are_faster", integers_are_faster);
  module.def("is_amd", is_amd);
  module.def("is_zen5_or_later", is_zen5_or_later);
  module.def("advise_huge_pages", advise_huge_pages, py::kw_only(), py::arg("address"), py::arg("bytes"));

  py::class_<Work>(module, "Batch", py::module_local())
      .def(py::init([](const std::string& instruction_set, const py::kwargs& keywords) {
        const auto [sizes, tokens] = parse<Batch, Tokens>(keywords);
        return new Work(runnable[instruction_set], sizes, tokens);
      }))
      .def_property_readonly("slots", [](const Work& work) { return work.valid ? work.batch.slots : -1; })
      .def_property_readonly("tokens", [](const Work& work) { return work.batch.tokens; })
      .def("chunk_end", &Work::chunk_end)
      .def("gather", by_keyword(&Work::gather))
      .def("project", by_keyword(&Work::project))
      .def("project_backward", by_keyword(&Work::project_backward))
      .def("add_weight_gradient", by_keyword(&Work::add_weight_gradient))
      .def("encode", by_keyword(&Work::encode))
      .def("gate_backward", by_keyword(&Work::gate_backward))
      .def("pool_backward", by_keyword(&Work::pool_backward))
      .def("score_backward", by_keyword(&Work::score_backward))
      .def("scatter", by_keyword(&Work::scatter))
      .def("clear_unused", by_keyword(&Work::clear_unused))
      .def("merge_repeats", by_keyword(&Work::merge))
      .def("score", by_keyword(&Work::score))
      .def("topic_vectors", by_keyword(&Work::topic_vectors))
      .def("topic_vectors_backward", by_keyword(&Work::topic_vectors_backward))
      .def("sum_by_slot", by_keyword(&Work::sum_by_slot))
      .def("add_rows", by_keyword(&Work::add_rows));
}

}  // namespace tae

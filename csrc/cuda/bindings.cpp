// The module tae_fast._cuda. It trusts the addresses that it is given: tae_fast/backends/cuda.py is the only caller.
#include <pybind11/pybind11.h>

#include <type_traits>

#include "../gil.h"
#include "../named.h"
#include "call.h"

namespace py = pybind11;

namespace tae {
namespace {

// Makes a field of `Call` a write-only property. Python sets it from an integer: an address, a dtype's code, a size or
// a flag.
template <class Field, class Owner>
void bind_field(py::class_<Call>& call, const char* name, Field Owner::*field) {
  const auto set = [field](Call& self, int64_t value) {
    if constexpr (std::is_pointer_v<Field>) {
      self.*field = reinterpret_cast<Field>(value);
    } else {
      self.*field = static_cast<Field>(value);
      if (static_cast<int64_t>(self.*field) != value) throw py::value_error("tae_fast: a size is 2^31 or more.");
    }
  };
  call.def_property(name, py::cpp_function(), set);
}

}  // namespace
}  // namespace tae

// These macros take the Python name from the C++ name, so the two cannot be mismatched.
#define TAE_FIELD(name) bind_field(call, #name, &Call::name)
#define TAE_METHOD(name) call.def(#name, &name)
#define TAE_LAUNCH(name) call.def(#name, &name, without_gil)

PYBIND11_MODULE(_cuda, module) {
  using namespace tae;
  // A launch blocks while the stream's queue is full, so it must not hold the GIL.
  const py::call_guard<WithoutGil> without_gil;
  export_dtypes(module);
  module.def("probe", &probe, without_gil);

  py::class_<Call> call(module, "Call", py::module_local());
  call.def(py::init([] { return Call{}; }));
  TAE_FIELD(dtype), TAE_FIELD(stream);

  // These are the fields of `Layout`.
  TAE_FIELD(num_documents), TAE_FIELD(num_tokens), TAE_FIELD(num_rows), TAE_FIELD(padded_length);
  TAE_FIELD(offsets), TAE_FIELD(offsets_are_int64);
  TAE_FIELD(index), TAE_FIELD(index_is_int64);
  TAE_FIELD(real), TAE_FIELD(order), TAE_FIELD(starts);

  // These are the fields of `Shape`.
  TAE_FIELD(width), TAE_FIELD(num_topics), TAE_FIELD(attention_dim), TAE_FIELD(gate_dim);
  TAE_FIELD(per_topic), TAE_FIELD(feature_gate);
  TAE_FIELD(chunk_begin), TAE_FIELD(chunk_rows), TAE_FIELD(scoring_parts);

  // These are the fields of `Arrays`.
  TAE_FIELD(values), TAE_FIELD(grad_values), TAE_FIELD(grad_tokens), TAE_FIELD(masked_values);
  TAE_FIELD(queries), TAE_FIELD(grad_queries), TAE_FIELD(score_weight), TAE_FIELD(grad_score_weight);
  TAE_FIELD(gate_down), TAE_FIELD(grad_gate_down), TAE_FIELD(gate_up), TAE_FIELD(grad_gate_up);
  TAE_FIELD(keys), TAE_FIELD(grad_keys), TAE_FIELD(scores), TAE_FIELD(grad_scores);
  TAE_FIELD(score_bias), TAE_FIELD(grad_score_bias);
  TAE_FIELD(attention), TAE_FIELD(grad_attention), TAE_FIELD(summary), TAE_FIELD(grad_summary);
  TAE_FIELD(output), TAE_FIELD(grad_output), TAE_FIELD(vectors), TAE_FIELD(grad_vectors);
  TAE_FIELD(partials), TAE_FIELD(scratch);

  TAE_METHOD(pool_scratch_bytes), TAE_METHOD(pool_backward_scratch_bytes);
  TAE_METHOD(topic_vectors_scratch_bytes), TAE_METHOD(topic_vectors_backward_scratch_bytes);
  TAE_METHOD(count_scoring_parts);

  TAE_LAUNCH(check_layout), TAE_LAUNCH(score), TAE_LAUNCH(pool);
  TAE_LAUNCH(pool_backward), TAE_LAUNCH(score_backward), TAE_LAUNCH(sum_partials), TAE_LAUNCH(add_pooling_gradient);
  TAE_LAUNCH(topic_vectors), TAE_LAUNCH(topic_vectors_backward);
}

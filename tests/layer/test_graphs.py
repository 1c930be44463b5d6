"""TAE in graphs: `torch.compile`, `torch.export` and ONNX."""

import io

import onnxruntime
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

from problems import ARCHITECTURES, assert_near, both_weightings, make_batch, make_layer, make_mask, make_packed, step
from tae_fast import ops, reference
from targets import CPU

BATCH_AND_LENGTH = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2


@pytest.fixture(autouse=True)
def forget_compilations():
    torch._dynamo.reset()


@both_weightings
def test_one_compilation_serves_every_shape(target, calls, architecture):
    layer, twin = make_layer(target, architecture)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    shapes = [(2, 7), (3, 3), (5, 12)] if target.simulated else [(2 + i % 11, 2 + (i + 5) % 199) for i in range(200)]
    for shape in shapes:
        batch = make_batch(target, *shape)
        assert_near(step(layer, *batch, compiled), step(twin, *batch))
    assert counter.frame_count == 1 and calls == {"forward": len(shapes), "backward": len(shapes)}


@both_weightings
def test_compiled_inference_and_attention(target, architecture):
    layer, twin = make_layer(target, architecture)
    hidden, mask = make_batch(target)
    compiled = torch.compile(
        lambda *batch: (layer(*batch), layer.attention(*batch)), fullgraph=True, backend="aot_eager"
    )
    with torch.no_grad():
        assert_near(compiled(hidden, mask.long()), (twin(hidden, mask), twin.attention(hidden, mask)))


def _with_attention(layer):
    def call(hidden, **layout):
        output, attention = layer(hidden, **layout, return_attention=True)
        extras = *attention, layer.topic_vectors(hidden, **layout)
        return output + sum(tensor.square().sum() for tensor in extras) / 100

    return call


@pytest.mark.parametrize("name, indexed", [("shared-topic", False), ("per_topic-feature", True)])
def test_one_compilation_serves_every_packed_shape(target, calls, name, indexed):
    layer, twin = make_layer(target, ARCHITECTURES[name])
    counter = CompileCounterWithBackend("inductor" if target == CPU else "aot_eager")
    compiled = torch.compile(_with_attention(layer), backend=counter, fullgraph=True, dynamic=True)
    for lengths in (4, 0, 9, 2, 11), (3, 5), (0, 20, 1):
        batch = make_packed(target, lengths, indexed)
        assert_near(step(layer, *batch, compiled), step(twin, *batch, _with_attention(twin)))
    assert counter.frame_count == 1 and calls["backward"] == 6


def test_a_jagged_tensor_compiles():
    layer, twin = make_layer(CPU, {})
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)

    def jagged(hidden, offsets):
        return compiled(torch.nested.nested_tensor_from_jagged(hidden, offsets))

    for lengths in (4, 0, 9, 2, 11), (3, 5):
        batch = make_packed(CPU, lengths)
        assert_near(step(layer, *batch, jagged), step(twin, *batch))
    assert counter.frame_count == 1


def test_a_compiled_layer_refuses_bad_values():
    compiled = torch.compile(make_layer(CPU, {})[0], backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="additive mask"):
        compiled(torch.ones(2, 3, 12), -torch.ones(2, 3))
    with pytest.raises(Exception, match="offsets must end"):
        compiled(torch.ones(5, 12), offsets=torch.tensor([0, 2, 9]))


@pytest.mark.parametrize("name, packed", [("shared-topic", False), ("per_topic-feature", True)])
def test_opcheck(target, name, packed):
    layer, _ = make_layer(target, ARCHITECTURES[name])
    hidden, layout = make_packed(target) if packed else (make_batch(target)[0], {})
    queries = reference.project_topics(layer.topics, layer.query_weight, layer.query_bias).detach().requires_grad_()
    call = ops.Call(
        hidden=hidden,
        real=None,
        offsets=layout.get("offsets"),
        index=None,
        queries=queries,
        **{name: getattr(layer, name) for name in ("key_weight", "score_weight", "gate_down", "gate_up")},
        max_length=None,
        feature_gate=layer.gate == "feature",
        backend=target.backend,
        with_vectors=packed,
        training=target.module not in ("triton", "cuda") or not layer.per_topic,  # they keep no tanh, on a CPU either
    )
    assert set(torch.library.opcheck(ops.encode, tuple(call)).values()) == {"SUCCESS"}
    results = ops.Results._make(tensor.detach() for tensor in ops.encode(*call))
    upstream = [tensor.clone().requires_grad_() for tensor in results[:4]]
    returned = ops.BackwardCall(results.attention, results.summary, results.kept, *upstream, [True] * 6 + [False])
    assert set(torch.library.opcheck(ops.encode_backward, (*call, *returned)).values()) == {"SUCCESS"}


def test_programs_exported_by_release_0_2_find_their_arguments():
    stored = "hidden real offsets index queries key_weight score_weight gate_down gate_up max_length feature_gate"
    stored = [*stored.split(), "backend", "with_vectors", "training"]
    arguments = ops.encode._schema.arguments
    assert [argument.name for argument in arguments[: len(stored)]] == stored
    assert all(argument.has_default_value() for argument in arguments[len(stored) :])


def test_opcheck_of_the_masks_op():
    assert set(torch.library.opcheck(torch.ops.tae_fast.real_tokens, (torch.eye(3),)).values()) == {"SUCCESS"}


@both_weightings
@pytest.mark.parametrize("grad_mode", [True, False], ids=["grad", "no_grad"])
def test_an_exported_model_trains_at_a_new_shape(target, calls, architecture, grad_mode):
    layer, twin = make_layer(target, architecture)
    with torch.set_grad_enabled(grad_mode):
        program = torch.export.export(layer, make_batch(target), dynamic_shapes=BATCH_AND_LENGTH)
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded, batch = torch.export.load(io.BytesIO(file.getvalue())).module(), make_batch(target, 3, 11)
    assert_near(_step_by_name(loaded, twin, batch), step(twin, *batch))
    assert calls["backward"] == 1


@pytest.mark.parametrize("name, indexed", [("shared-topic", True), ("per_topic-feature", False)])
def test_an_exported_model_trains_on_packed_input(name, indexed):
    layer, twin = make_layer(CPU, ARCHITECTURES[name])
    hidden, layout = make_packed(CPU, indexed=indexed)
    dynamic = {name: {0: torch.export.Dim.DYNAMIC} for name in ("hidden", *layout)}
    exported = torch.export.export(layer, (hidden,), layout, dynamic_shapes=dynamic).module()
    batch = make_packed(CPU, (9, 2, 0, 13), indexed)
    assert_near(_step_by_name(exported, twin, batch), step(twin, *batch))


def test_onnxruntime_runs_indexed_input():
    layer, twin = make_layer(CPU, {})
    hidden, layout = make_packed(CPU, indexed=True)
    dynamic = {name: {0: torch.export.Dim.DYNAMIC} for name in ("hidden", *layout)}
    model = torch.onnx.export(layer.eval(), (hidden,), kwargs=layout, dynamic_shapes=dynamic).model_proto
    hidden, layout = make_packed(CPU, (9, 2, 0, 13), indexed=True)
    feed = {name: tensor.detach().numpy() for name, tensor in {"hidden": hidden, **layout}.items()}
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert_near(torch.from_numpy(found), twin(hidden, **layout))


def _step_by_name(model, like, batch):
    hidden, layout = batch
    output = model(hidden, **layout) if isinstance(layout, dict) else model(*batch)
    leaves = [hidden, *(model.get_parameter(name) for name, _ in like.named_parameters())]
    return [output, *torch.autograd.grad(output.square().sum(), leaves)]


@pytest.mark.parametrize(
    "name, backend, mask_dtype", [("shared-topic", "auto", torch.int64), ("per_topic-feature", "native", torch.bool)]
)
def test_onnxruntime_runs_the_export_at_a_new_shape(name, backend, mask_dtype):
    layer, twin = make_layer(CPU, ARCHITECTURES[name])
    layer.backend = backend
    hidden, mask = make_batch(CPU)
    program = torch.onnx.export(layer.eval(), (hidden, mask.to(mask_dtype)), dynamic_shapes=BATCH_AND_LENGTH)
    model = program.model_proto
    assert {node.domain for node in model.graph.node} == {""}
    hidden, mask = torch.randn(4, 19, 12), make_mask("holes", 4, 19)
    mask[2], hidden[2] = False, torch.nan
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (found,) = session.run(None, {"hidden": hidden.numpy(), "mask": mask.to(mask_dtype).numpy()})
    assert_near(torch.from_numpy(found), twin(hidden, mask))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("grad_mode", [True, False], ids=["grad", "no_grad"])
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_other_tracers_record_the_op(tracer, grad_mode):
    layer, twin = make_layer(CPU, {})
    example, batch = make_batch(CPU), make_batch(CPU)
    with torch.set_grad_enabled(grad_mode):
        traced = make_fx(layer)(*example) if tracer == "make_fx" else torch.jit.trace(layer, example)
        assert_near(traced(*batch), twin(*batch))


def test_the_reference_compiles_whole():
    layer, twin = make_layer(CPU, {})
    compiled, batch = torch.compile(twin, backend="aot_eager", fullgraph=True), make_batch(CPU)
    assert_near(step(twin, *batch, compiled), step(layer, *batch))

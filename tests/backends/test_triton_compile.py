"""The Triton kernels as a GPU would get them, compiled in a child process that needs no GPU."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from children import child_environment

triton = pytest.importorskip("triton")

TOOLS = Path(__file__).parents[1] / "tools"
SHARED_MEMORY = {"sm_75": 64, "sm_80": 163, "sm_89": 99, "sm_90": 227, "gfx942": 64}  # KB that a program can have
IS_TRITON_3_6 = triton.__version__.startswith("3.6.")
SPILLED_BYTES = 64 if IS_TRITON_3_6 else 0  # 3.6 spills a few registers in some kernels.
# These kernels keep some registers in memory, so that more programs fit.
PARKED_BYTES = {"forward_kernel": 16, "shared_backward_kernel": 352 if IS_TRITON_3_6 else 256}
# No inner loop may spill, but for one: with 3.6 the shared backward of the 16-bit dtypes does so on sm_90.
SPILLED_SHARE_OF_A_LOOP = {"shared_backward_kernel": 0.05} if IS_TRITON_3_6 else {}
DTYPES = ("float32", "tf32", "bfloat16", "float16", "float64")
LAYOUTS = ("padded", "packed", "indexed")
TAKE_TICKETS = ("forward", "spread_pooling", "row_sums", "topic_vectors")


@pytest.fixture(scope="module")
def compiled():
    """Takes the fields of a `triton_compile.Case`, and returns a description of each launch."""
    environment = child_environment(PYTHONPATH=os.pathsep.join(sys.path))
    command = [sys.executable, TOOLS / "triton_compile.py", "describe"]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def ask(**case):
            print(json.dumps(case), file=child.stdin, flush=True)
            answer = json.loads(child.stdout.readline() or '"the compiling process died"')
            assert isinstance(answer, list), answer
            return answer

        yield ask


def case_of(target, dtype, per_topic):
    """The layouts, gates and results take turns, so that each target gets each layout for both kinds of weights."""
    turn = list(SHARED_MEMORY).index(target) + DTYPES.index(dtype)
    return {
        "target": target,
        "dtype": dtype,
        "per_topic": per_topic,
        "layout": LAYOUTS[(turn + 2 * per_topic) % 3],
        "feature_gate": bool((turn + per_topic) % 2),
        "upstream": ["summary", "topic_vectors"] if turn % 2 else [],
        "biased": bool(turn % 2),
    }


def configurations():
    """Every target, dtype and kind of weights. The default cases have every kernel and layout between them."""
    default = [("sm_90", "bfloat16", False), ("sm_90", "float32", False), ("sm_90", "bfloat16", True)]
    for fields in itertools.product(SHARED_MEMORY, DTYPES, (False, True)):
        (target, dtype, per_topic), case = fields, case_of(*fields)
        if dtype != "tf32" or target not in ("sm_75", "gfx942"):  # there it is float32's configuration
            name = f"{target}-{dtype}-{'per_topic' if per_topic else 'shared'}-{case['layout']}"
            marks = () if fields in [*default, ("gfx942", "bfloat16", False)] else pytest.mark.slow
            yield pytest.param(case, id=name, marks=marks)


@pytest.mark.parametrize("case", list(configurations()))
def test_a_configuration_suits_its_gpu(compiled, case):
    target, dtype = case["target"], case["dtype"]
    multiplying = {"projection_backward_kernel", "topic_vectors_kernel", "topic_vectors_backward_kernel"}
    if case["per_topic"]:
        scoring = "row_scores_kernel" if case["layout"] == "indexed" else "forward_kernel"
        multiplying |= {scoring, "per_topic_backward_kernel"}
    for kernel in compiled(**case):
        name, atomics = kernel["name"], kernel["atomics"]
        assert kernel["shared"] <= SHARED_MEMORY[target] * 1024, name
        if target in ("sm_80", "sm_90"):
            assert kernel["stack"] <= max(SPILLED_BYTES, PARKED_BYTES.get(name, 0)), f"{name} spills"
            assert kernel["spills_in_a_loop"] <= SPILLED_SHARE_OF_A_LOOP.get(name, 0), name
        if name in multiplying:
            assert bool(kernel["tensor_cores"]) == (dtype in ("tf32", "bfloat16", "float16") and target != "sm_75"), (
                name
            )
        if dtype != "tf32":
            assert not any("tf32" in word or "xf32" in word for word in kernel["tensor_cores"]), name
        if target != "gfx942":
            assert kernel["asserts"] == (name == "prepare_kernel"), name
            assert bool(atomics) == (name.removesuffix("_kernel") in TAKE_TICKETS), name
            assert all(re.fullmatch(r"atom\.global\.gpu\.acq_rel\.add\.[us]32", atomic) for atomic in atomics), name


@pytest.mark.parametrize("dtype, change", [("bfloat16", {}), ("bfloat16", {"layout": "padded"}), ("float32", {})])
def test_instructions_for_each_term(compiled, dtype, change):
    """A multiprocessor issues 8 instructions in the time of a special-function one. Neither may become the bound."""
    step = compiled(**case_of("sm_90", dtype, False) | change)
    forward, backward = (kernel["tanh"] for kernel in step if "tanh" in kernel)
    (instructions, special), (backward_instructions, backward_special) = forward["factored"], backward["factored"]
    assert instructions <= 4.8 and special <= 36 / 64
    assert backward_instructions <= 10.3 and backward_special <= 66 / 64
    assert forward["plain"][0] <= 8.2 * forward["plain"][1] and forward["plain"][1] <= (2 if dtype == "float32" else 1)


@pytest.mark.parametrize(
    "target, dtype",
    [("sm_75", "float32"), ("sm_80", "float32"), ("sm_80", "bfloat16"), ("sm_89", "float32"), ("sm_90", "float32")],
)
def test_the_shared_backward_spills_in_no_loop_at_the_classifiers_sizes(compiled, target, dtype):
    sizes = {"width": 256, "topics": 32, "attention_dim": 32, "layout": "indexed", "biased": True}
    (kernel,) = compiled(target=target, dtype=dtype, **sizes, only="shared_backward_kernel")
    assert kernel["spills_in_a_loop"] == 0
    assert kernel["tanh"]["factored"][0] <= 10.5  # which also shows that the inner loop was found
    assert kernel["shared"] <= SHARED_MEMORY[target] * 1024


def test_new_shapes_compile_nothing(compiled):
    lengths = [1, 2, 16, 17, 32, 512, 2048, 2049, 4096, 100_000, *range(3, 573, 3)]
    shapes = [{"batch": batch, "length": length} for batch, length in zip(itertools.cycle([1, 16, 33, 256]), lengths)]
    steps = [compiled(**case_of("sm_90", "bfloat16", True), **shape) for shape in shapes]
    assert len(steps) == 200
    assert len({kernel["hash"] for step in steps for kernel in step}) == 10  # with the topic vectors' two


# Sizes change the tiles' shapes and so the layouts, which the interpreter knows nothing of.
ODD_SIZES = [
    pytest.param({"width": 1, "topics": 1, "attention_dim": 1}, id="ones"),
    pytest.param({"width": 769, "topics": 33, "attention_dim": 100}, id="ragged"),
    pytest.param({"width": 4096, "topics": 128, "attention_dim": 1024}, id="large"),
    pytest.param({"batch": 70_000, "length": 40_000, "width": 7, "topics": 3}, id="2^31"),
    *(pytest.param({"needs": [place == only for place in range(6)]}, id=f"gradient{only}") for only in range(3)),
]


@pytest.mark.slow
@pytest.mark.parametrize("sizes", ODD_SIZES)
@pytest.mark.parametrize("per_topic", [False, True], ids=["shared", "per_topic"])
@pytest.mark.parametrize("target", ["sm_75", "sm_89", "gfx942"])
def test_odd_sizes_compile_and_fit(compiled, target, sizes, per_topic):
    layout = {} if per_topic else {"layout": "indexed", "positions": "int32", "upstream": ["topic_vectors"]}
    step = compiled(target=target, dtype="bfloat16", per_topic=per_topic, feature_gate=per_topic, **layout, **sizes)
    assert max(kernel["shared"] for kernel in step) <= SHARED_MEMORY[target] * 1024


@pytest.mark.slow
@pytest.mark.parametrize("dtype, per_topic", [("tf32", False), ("bfloat16", True)])
@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
def test_blackwell_compiles_and_fits(compiled, target, dtype, per_topic):
    step = compiled(target=target, dtype=dtype, per_topic=per_topic, feature_gate=per_topic)
    assert max(kernel["shared"] for kernel in step) <= 99 * 1024


def on_the_stand_in(test):
    test = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is tested instead")(test)
    return pytest.mark.slow(pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")(test))


def run_script(name, *arguments, text="", **environment):
    command = [sys.executable, TOOLS / name, *arguments]
    environment = child_environment(PYTHONPATH=os.pathsep.join(sys.path), **environment)
    child = subprocess.run(command, env=environment, input=text, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout


@on_the_stand_in
def test_every_launch_reaches_the_driver_intact():
    assert len(run_script("triton_host.py", "check").split()) == 13  # the kernels' names


@on_the_stand_in
def test_a_second_process_finds_the_kernels_in_the_cache(tmp_path):
    """The first is the script that compiles ahead, and the second goes through Triton's own driver."""
    cache = {"TRITON_CACHE_DIR": str(tmp_path)}
    assert run_script("triton_compile.py", "warm", "2", text='{"dtype": "bfloat16"}', **cache).startswith("7 kernels")
    second = json.loads(run_script("triton_host.py", "first", **cache))
    assert (second["compiled"], second["found"]) == (0, 7)

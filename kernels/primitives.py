"""What the kernels share: loads, arithmetic, tickets, and every difference between a GPU and the interpreter.

"Wide" is the accumulation dtype: float32, or float64 for float64. Rows and tokens are numbered in 64 bits.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TWO_LOG2_E = tl.constexpr(2.8853900817779268)


def pointers_and_numbers(function: Callable[..., None]) -> tuple[list[str], list[str]]:
    """The names of a kernel's parameters. It takes pointers, then two or more numbers, then its plan."""
    names = [name for name in inspect.signature(function).parameters if name != "plan"]
    return [name for name in names if name.endswith("_ptr")], [name for name in names if not name.endswith("_ptr")]


def kernel(function: Callable[..., None]) -> Any:
    """No number's value is compiled in."""
    return triton.jit(function, do_not_specialize=pointers_and_numbers(function)[1])


def _interpreted_steps(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# A `range` with run-time bounds, which Triton 3.6 cannot interpret. A `while` loop would not be pipelined on a GPU.
steps = _interpreted_steps if INTERPRETED else tl.range


@triton.jit
def load_wide(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Zero where not `live`, whatever the memory holds."""
    loaded = tl.load(pointers, live, other=0.0)
    if loaded.dtype != tl.float64:
        loaded = loaded.to(tl.float32)
    return loaded


@triton.jit
def load_rows(
    matrix_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, size: tl.constexpr, padded: tl.constexpr
) -> tl.tensor:
    """Whole rows of a matrix with `size` columns: [rows, padded], wide."""
    columns = tl.arange(0, padded)[None, :]
    return load_wide(matrix_ptr + rows[:, None] * size + columns, live[:, None] & (columns < size))


@triton.jit
def holding(scratch_ptr: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Scratch is cut from one wide buffer, whatever it is to hold."""
    return scratch_ptr.to(tl.pointer_type(dtype))


@triton.jit
def arrives_last(ticket_ptr: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in one of the `programs` that share a ticket, which then sees all that the others stored before the call."""
    # One thread takes the ticket for its program. The barrier puts every thread's stores before that thread's release.
    tl.debug_barrier()
    # The additions form one chain, so the acquire of the last synchronises with the release of every earlier one.
    arrived = tl.atomic_add(ticket_ptr, 1, sem="acq_rel", scope="gpu")
    # And this barrier puts every thread's later loads after the acquire.
    tl.debug_barrier()
    return arrived == programs - 1


@triton.jit
def sum_parts(
    partials_ptr: tl.tensor,
    parts: tl.tensor,
    stride: tl.constexpr,
    size: tl.constexpr,
    padded: tl.constexpr,
    step: tl.constexpr,
) -> tl.tensor:
    """The sum of `parts` vectors of `size` that lie `stride` apart, in the order of their places: [padded].

    Other programs of this launch may have stored them. ".cg" reads from L2, the cache that all multiprocessors share.
    """
    columns = tl.arange(0, padded)[None, :]
    total = tl.full([padded], 0, partials_ptr.dtype.element_ty)
    for first in steps(0, parts, step):
        places = first + tl.arange(0, step)[:, None]
        live = (places < parts) & (columns < size)
        total += tl.sum(tl.load(partials_ptr + places * stride + columns, live, other=0.0, cache_modifier=".cg"), 0)
    return total


@triton.jit
def store_or_add(pointers: tl.tensor, terms: tl.tensor, live: tl.tensor, add: tl.tensor) -> None:
    """For memory that no other program of the launch touches."""
    if add:
        terms += tl.load(pointers, live, other=0.0).to(terms.dtype)
        tl.debug_barrier()  # the thread that loads an element need not be the one that stores it
    tl.store(pointers, terms, live)


@triton.jit
def exp_twice(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * TWO_LOG2_E)


@triton.jit
def with_sign(size: tl.tensor, x: tl.tensor) -> tl.tensor:
    """C's `copysign` for wide numbers, in one instruction."""
    bits: tl.constexpr = tl.int64 if x.dtype == tl.float64 else tl.int32
    others: tl.constexpr = 2 ** (bits.primitive_bitwidth - 1) - 1
    return (size.to(bits, bitcast=True) & others | x.to(bits, bitcast=True) & ~others).to(x.dtype, bitcast=True)


@triton.jit
def excess(x: tl.tensor, power: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """exp(2x) - 1, given `power` = exp(2x). Near 0, where the subtraction would cancel, it is Taylor's series.

    For inputs of a half `dtype` the series stops early, and errs by a tenth of float16's own rounding.
    """
    if dtype.primitive_bitwidth == 16:
        result = tl.where(tl.abs(x) < 2.0**-7, x * (2 + 2 * x), power - 1)
    else:
        reach: tl.constexpr = 2.0**-6 if dtype == tl.float64 else 2.0**-2
        tail = x * (x * (x * (8 / 315) + 4 / 45) + 4 / 15) + 2 / 3
        result = tl.where(tl.abs(x) < reach, x * (2 + x * (2 + x * (x * tail + 4 / 3))), power - 1)
    return result


@triton.jit
def reciprocal(x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """For a normal number or infinity. Within one ulp, without the range checks of `/`."""
    if plan.ptx and x.dtype == tl.float32:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1 / x
    return result


@triton.jit
def tanh(x: tl.tensor, dtype: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """Of a wide `x`, with a relative error that suits the inputs' `dtype`, however small `x` is."""
    if plan.ptx and dtype.primitive_bitwidth == 16:  # PTX promises a relative error of 2^-11, which is float16's
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # The exponential's form errs by an epsilon of 1. Near 0 a polynomial takes over, as far as it is as good.
        square = x * x
        if x.dtype == tl.float64:  # Taylor's
            near, tail = square < 2.0**-12, square * (square * (-17 / 315) + 2 / 15) - 1 / 3
        else:  # the one with the least relative error for |x| < 1/2, which is 1.5e-8
            near = square < 0.25
            tail = square * (square * (square * 0.0172569843 - 0.0530529478) + 0.133259873) - 0.333331484
        size = 1 - 2 * reciprocal(1 + exp_twice(tl.abs(x)), plan)  # near -1, the form would round a reciprocal near 1
        result = tl.where(near, x + x * square * tail, with_sign(size, x))
    return result


@triton.jit
def wide_zeros(
    like_ptr: tl.tensor, first: tl.constexpr, second: tl.constexpr = None, third: tl.constexpr = None
) -> tl.tensor:
    """Up to three sizes, one by one: Triton 3.6 cannot pass a list of the plan's fields to a function."""
    wide: tl.constexpr = tl.float64 if like_ptr.dtype.element_ty == tl.float64 else tl.float32
    if second is None:
        zeros = tl.full([first], 0, wide)
    elif third is None:
        zeros = tl.full([first, second], 0, wide)
    else:
        zeros = tl.full([first, second, third], 0, wide)
    return zeros


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, with a wide `total`."""
    if INTERPRETED or not plan.tensor_cores:  # the interpreter would multiply bfloat16's bit patterns
        left, right = left.to(total.dtype), right.to(total.dtype)
    if total.dtype == tl.float64:  # Triton 3.6 cannot compile its `tl.dot` beside a mask of bytes
        total += tl.sum(tl.trans(left)[:, :, None] * right[:, None, :], 0)
    else:
        total = tl.dot(left, right, total, input_precision="tf32" if plan.tf32 else "ieee", out_dtype=total.dtype)
    return total

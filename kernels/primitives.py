"""What the kernels share: loads, arithmetic, synchronisation, and every difference between a GPU and the interpreter.

Kernels compute in the accumulation dtype, which is float64 for float64 inputs and float32 for all others. They number
rows and tokens in 64 bits. plan.py explains the letters in the shape notes.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TWO_LOG2_E = tl.constexpr(2.8853900817779268)  # exp(2x) is 2 to the power of x times this.


def pointer_and_integer_names(function: Callable[..., None]) -> tuple[list[str], list[str]]:
    """The names of a kernel's pointers, which end in `_ptr`, and those of its integers.

    The launcher relies on their order. Every kernel takes its pointers, then two or more integers, and then its plan.
    """
    names = [name for name in inspect.signature(function).parameters if name != "plan"]
    return [name for name in names if name.endswith("_ptr")], [name for name in names if not name.endswith("_ptr")]


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that is not compiled again when an integer argument is 1 or a multiple of 16."""
    _, integers = pointer_and_integer_names(function)
    return triton.jit(function, do_not_specialize=integers)


def _interpreted_range(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# Triton 3.6 cannot interpret a `range` whose bounds are known only at run time, and a GPU would not pipeline a `while`
# loop. Such loops use this name, which works in both.
runtime_range = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def load_upcast(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads in the accumulation dtype. Masked elements are 0, whatever the memory holds."""
    loaded = tl.load(pointers, mask, other=0.0)
    if loaded.dtype != tl.float64:
        loaded = loaded.to(tl.float32)
    return loaded


@triton.jit
def load_rows(
    matrix_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, row_size: tl.constexpr, padded_size: tl.constexpr
) -> tl.tensor:
    """Loads whole rows of a contiguous matrix in the accumulation dtype, as [rows, padded_size] padded with zeros."""
    columns = tl.arange(0, padded_size)[None, :]
    return load_upcast(matrix_ptr + rows[:, None] * row_size + columns, row_mask[:, None] & (columns < row_size))


@triton.jit
def cast_pointer(scratch_ptr: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The host cuts all scratch from one buffer of floats, so scratch that holds another dtype needs this cast."""
    return scratch_ptr.to(tl.pointer_type(dtype))


@triton.jit
def arrives_last(ticket_ptr: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """Whether this program is the last of `num_programs` to call this function with the same ticket.

    A ticket is a counter that starts at 0. The last program sees all that the others stored before their calls, so it
    can add up their results, and no program has to wait.
    """
    # One thread increments the ticket for its program. This barrier puts every thread's stores before that release.
    tl.debug_barrier()
    # The increments form one chain, so the acquire of the last synchronises with the release of every earlier one.
    arrived_before = tl.atomic_add(ticket_ptr, 1, sem="acq_rel", scope="gpu")
    # This barrier puts every thread's later loads after the acquire.
    tl.debug_barrier()
    return arrived_before == num_programs - 1


@triton.jit
def sum_parts(
    partials_ptr: tl.tensor,
    num_parts: tl.tensor,
    stride: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    step: tl.constexpr,
) -> tl.tensor:
    """Adds up `num_parts` vectors of `size` elements that lie `stride` apart, `step` at a time. Returns [padded_size].

    Other programs of this launch may have stored them, so the loads bypass this multiprocessor's own cache (".cg").
    """
    columns = tl.arange(0, padded_size)[None, :]
    total = tl.full([padded_size], 0, partials_ptr.dtype.element_ty)
    for first_part in runtime_range(0, num_parts, step):
        parts = first_part + tl.arange(0, step)[:, None]
        mask = (parts < num_parts) & (columns < size)
        total += tl.sum(tl.load(partials_ptr + parts * stride + columns, mask, other=0.0, cache_modifier=".cg"), 0)
    return total


@triton.jit
def store_or_add(pointers: tl.tensor, terms: tl.tensor, mask: tl.tensor, add: tl.tensor) -> None:
    """Stores `terms`, or with `add` adds them to what is there. No other program may touch that memory."""
    if add:
        terms += tl.load(pointers, mask, other=0.0).to(terms.dtype)
        tl.debug_barrier()  # The thread that loads an element need not be the one that stores it.
    tl.store(pointers, terms, mask)


@triton.jit
def exp_2x(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * TWO_LOG2_E)


@triton.jit
def copysign(magnitude: tl.tensor, sign: tl.tensor) -> tl.tensor:
    """C's `copysign` for float32 or float64, written so that it compiles to one instruction."""
    bits: tl.constexpr = tl.int64 if sign.dtype == tl.float64 else tl.int32
    all_but_sign: tl.constexpr = 2 ** (bits.primitive_bitwidth - 1) - 1
    combined = magnitude.to(bits, bitcast=True) & all_but_sign | sign.to(bits, bitcast=True) & ~all_but_sign
    return combined.to(sign.dtype, bitcast=True)


@triton.jit
def expm1_2x(x: tl.tensor, exponential: tl.tensor, input_dtype: tl.constexpr) -> tl.tensor:
    """exp(2x) - 1, given `exponential` = exp(2x). Near 0 the subtraction would cancel, so it takes Taylor's series.

    For a 16-bit `input_dtype` the series has only two terms, and errs by a tenth of float16's own rounding.
    """
    if input_dtype.primitive_bitwidth == 16:
        result = tl.where(tl.abs(x) < 2.0**-7, x * (2 + 2 * x), exponential - 1)
    else:
        series_limit: tl.constexpr = 2.0**-6 if input_dtype == tl.float64 else 2.0**-2
        tail = x * (x * (x * (8 / 315) + 4 / 45) + 4 / 15) + 2 / 3
        result = tl.where(tl.abs(x) < series_limit, x * (2 + x * (2 + x * (x * tail + 4 / 3))), exponential - 1)
    return result


@triton.jit
def reciprocal(x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """1 / x within one ulp, for a normal number or infinity. It saves the range checks that Triton's `/` makes."""
    if plan.inline_ptx and x.dtype == tl.float32:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1 / x
    return result


@triton.jit
def tanh(x: tl.tensor, input_dtype: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """tanh in the accumulation dtype. However small `x` is, its relative error suits the layer's `input_dtype`."""
    if plan.inline_ptx and input_dtype.primitive_bitwidth == 16:
        # PTX promises a relative error of 2^-11 for this instruction, which equals float16's own rounding.
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # 1 - 2 / (1 + exp(2x)) has an absolute error of one epsilon, so near 0 a polynomial takes its place.
        square = x * x
        if x.dtype == tl.float64:  # This is Taylor's series.
            near_zero = square < 2.0**-12
            tail = square * (square * (-17 / 315) + 2 / 15) - 1 / 3
        else:  # These coefficients minimise the largest relative error for |x| < 1/2, which is then 1.5e-8.
            near_zero = square < 0.25
            tail = square * (square * (square * 0.0172569843 - 0.0530529478) + 0.133259873) - 0.333331484
        # For a negative x the reciprocal would lie near 1, where its rounding error is largest. So this takes |x|.
        magnitude = 1 - 2 * reciprocal(1 + exp_2x(tl.abs(x)), plan)
        result = tl.where(near_zero, x + x * square * tail, copysign(magnitude, x))
    return result


@triton.jit
def new_accumulator(
    like_ptr: tl.tensor, size0: tl.constexpr, size1: tl.constexpr = None, size2: tl.constexpr = None
) -> tl.tensor:
    """Zeros with up to three axes, in the accumulation dtype for the elements of `like_ptr`.

    The sizes come one by one because Triton 3.6 cannot pass a list of the plan's fields to a function.
    """
    dtype: tl.constexpr = tl.float64 if like_ptr.dtype.element_ty == tl.float64 else tl.float32
    if size1 is None:
        zeros = tl.full([size0], 0, dtype)
    elif size2 is None:
        zeros = tl.full([size0, size1], 0, dtype)
    else:
        zeros = tl.full([size0, size1, size2], 0, dtype)
    return zeros


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, where `total` has the accumulation dtype."""
    if INTERPRETED or not plan.tensor_cores:  # The interpreter would multiply bfloat16's bit patterns as integers.
        left, right = left.to(total.dtype), right.to(total.dtype)
    if total.dtype == tl.float64:  # Triton 3.6 cannot compile a float64 `tl.dot` in a kernel that loads a boolean mask.
        total += tl.sum(tl.trans(left)[:, :, None] * right[:, None, :], 0)
    else:
        total = tl.dot(left, right, total, input_precision="tf32" if plan.tf32 else "ieee", out_dtype=total.dtype)
    return total

"""Every private call into torch. bench/layer/test_shortcuts.py times those that are here for speed."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None), bool, int, str])


# The next three functions have no public counterpart in torch.
def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises unless the one-element `condition` is true. On CUDA that is a device-side assert, which needs no sync."""
    # MPS has no such assert before torch 2.13.
    torch._assert_async(condition.cpu() if condition.device.type == "mps" else condition, message)


def inside_transform() -> bool:
    """Whether `torch.func.grad`, `vmap` or one of their kin is running."""
    return torch._C._are_functorch_transforms_active()


def inside_forward_mode() -> bool:
    """Whether forward-mode derivatives are being taken, as by `torch.func.jvp`."""
    return forward_ad._current_level >= 0


# The remaining functions are here to save time.
def unobserved(*arguments: object) -> bool:
    """Whether no tracer, mode, transform, profiler or tensor subclass could be watching an op on these arguments.

    The op may then skip torch's dispatcher, which would take a good part of a small call's time.
    """
    return not (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, arguments))
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


def in_memory(gradient: Tensor) -> bool:
    """Whether the tensor's values can be read at its address. Those of `is_grads_batched=True`, for one, cannot."""
    return torch._C._has_storage(gradient) and not (gradient.is_neg() or gradient._is_zerotensor())


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of autocast on this tensor's device, or None where autocast is off."""
    if not torch._C._is_any_autocast_enabled() and (tensor.is_cpu or tensor.is_cuda):
        return None
    device_type = tensor.device.type
    enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def cpu_matmul_precision() -> str:
    """`torch.backends.mkldnn.matmul.fp32_precision`, which torch's older and more general switches set too."""
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul")


def current_stream(device_index: int) -> int:
    """The handle of torch's current CUDA stream, without building a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` by oneDNN. It copies a `left` that is transposed, and takes `right` as it lies."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")

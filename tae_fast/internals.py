"""Every private call into torch. bench/layer/test_shortcuts.py times those that are here for speed."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None), bool, int, str])


# These have no public counterpart.
def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises on the CPU. On CUDA it is a device-side assert, which needs no sync. MPS has none before torch 2.13."""
    torch._assert_async(condition.cpu() if condition.device.type == "mps" else condition, message)


def inside_transform() -> bool:
    """Whether `torch.func.grad`, `vmap` or one of their kin is running."""
    return torch._C._are_functorch_transforms_active()


def inside_forward_mode() -> bool:
    return forward_ad._current_level >= 0


# These save time on the host.
def unobserved(*arguments: object) -> bool:
    """Whether an op on these arguments may skip torch's dispatcher, which would take a quarter of a small call's time:
    no tracer, mode, transform, profiler or tensor subclass could be listening."""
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
    """False for what only the dispatcher can read, such as the gradients of `is_grads_batched=True`."""
    return torch._C._has_storage(gradient) and not (gradient.is_neg() or gradient._is_zerotensor())


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None unless autocast is on for this device."""
    if not torch._C._is_any_autocast_enabled() and device.type in ("cpu", "cuda"):
        return None
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def current_stream(device_index: int) -> int:
    """The handle of torch's current CUDA stream, without building a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` by oneDNN. It copies a `left` that is transposed, and takes `right` as it lies."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")

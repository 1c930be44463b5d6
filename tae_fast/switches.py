"""The values that the layer's `gate` and `backend` take. The classifier reads them here without importing torch."""

from typing import Literal, get_args

Gate = Literal["topic", "feature"]
BackendName = Literal["auto", "triton", "native", "reference"]

GATES = get_args(Gate)
BACKENDS = get_args(BackendName)

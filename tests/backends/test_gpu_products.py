"""The product over all tokens is summed in float32, by each of its routes."""

from functools import partial

import pytest
import torch

from tae_fast.backends import gpu_products

DEVICES = ["cpu", pytest.param("cuda", id="products-gpu")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fp16_accumulation", [False, True])
def test_the_half_types_are_summed_in_float32(request, monkeypatch, device, dtype, fp16_accumulation):
    """A long sum with a small result is one that cuBLAS splits. These sums also pass float16's largest number."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(gpu_products, "MAX_UPCAST_ELEMENTS", 2**18)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "allow_fp16_accumulation", matmul.allow_fp16_accumulation))
    matmul.allow_fp16_accumulation = fp16_accumulation
    torch.manual_seed(0)
    left, right = (4 * torch.rand(20_000, columns).to(device, dtype) for columns in (16, 24))
    found = gpu_products.add_transposed_product(
        gpu_products.add_transposed_product(None, left, right), left[:7], right[:7]
    )
    expected = left.double().T @ right.double() + left[:7].double().T @ right[:7].double()
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected, rtol=2e-4, atol=0)

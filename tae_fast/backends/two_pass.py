"""The backward of a backend that pools the topic vectors in a second pass, from the attention of its usual forward."""

from collections.abc import Callable

from torch import Tensor

from tae_fast.backends.interface import Gradients, Needs, Saved, Upstream
from tae_fast.inputs import Inputs
from tae_fast.tokens import Tokens


def backward(
    output_backward: Callable[[Inputs, Saved, Upstream, Needs], Gradients],
    vectors_backward: Callable[[Tokens, Tensor, Tensor, bool], tuple[Tensor, Tensor | None]],
    inputs: Inputs,
    saved: Saved,
    upstream: Upstream,
    needs: Needs,
) -> Gradients:
    """`Backend.backward`, put together from the backward of each pass.

    Args:
        output_backward: the backward of the usual forward. It ignores `inputs.with_vectors`.
        vectors_backward: the backward of c_i = sum_j alpha_ij h_j. It takes the tokens, the attention, the topic
            vectors' gradient, and whether the values need one. It returns the attention's gradient, [T, N], which may
            hold anything at padding, and the values' gradient with the attention held fixed.
    """
    if not inputs.with_vectors:
        return output_backward(inputs, saved, upstream, needs)
    grad_attention, through_vectors = vectors_backward(inputs.tokens, saved.attention, upstream.output, needs.values)
    no_grad_output = inputs.values.new_zeros(inputs.tokens.documents, inputs.values.shape[1])
    gradients = output_backward(inputs, saved, Upstream(no_grad_output, grad_attention, None), needs)
    if gradients.values is not None and through_vectors is not None:
        gradients.values.add_(through_vectors)
    return gradients

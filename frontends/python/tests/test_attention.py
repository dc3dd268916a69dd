"""Attention that PyTorch itself would take apart: with dropout, or with a mask that is learnt."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

from compiling import compiled, fresh  # noqa: F401  (a fixture)


def largest_saved(function, *inputs):
    """The most elements in a tensor that a call saves for its backward pass."""
    counts = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: counts.append(x.numel()), lambda x: x):
        function(*inputs)
    return max(counts)


@pytest.mark.parametrize("dynamic", [False, True])
def test_both_passes_drop_the_same_weights(dynamic):
    def f(q, k, v, bias):
        return sdpa(q, k, v, bias, dropout_p=0.25, enable_gqa=True)

    # With these values, the result shows the weights themselves.
    v = torch.eye(37).repeat(2, 2, 1, 1)
    inputs = [torch.randn(2, 4, 50, 8), torch.randn(2, 2, 37, 8), v, torch.randn(4, 50, 37)]
    q, k, v, bias = (x.requires_grad_() for x in inputs)
    function = compiled(f, dynamic)
    y = function(*inputs)
    kept = y != 0
    assert abs(kept.float().mean() - 0.75) < 0.02
    assert not torch.equal(kept, function(*inputs) != 0)

    scores = q @ k.repeat_interleave(2, 1).mT / 8**0.5 + bias
    expected = (scores.softmax(-1) * kept / 0.75) @ v.repeat_interleave(2, 1)
    dy = torch.randn_like(y)
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, inputs, dy), torch.autograd.grad(expected, inputs, dy))


def test_a_mask_gets_its_gradient_without_dropout():
    inputs = [torch.randn(3, 2, 49, 16, requires_grad=True) for _ in "qkv"]
    inputs.append(torch.randn(1, 2, 49, 49, requires_grad=True))
    found, expected = (
        torch.autograd.grad(f(*inputs).square().sum(), inputs)
        for f in (compiled(lambda *args: sdpa(*args)), sdpa)
    )
    assert_close(found, expected)


def test_a_transformer_layer_in_training_saves_no_weights():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(1, 300, 16)
    assert largest_saved(layer, x) >= 2 * 300 * 300
    assert largest_saved(compiled(layer), x) < 300 * 300


def test_the_ops_agree_with_their_lowerings_where_pytorch_runs_them():
    def f(q, k, v, mask, seed):
        return torch.ops.opweld.attention(q, k, v, mask, seed, 0.4, False, 0.3)

    variables = [torch.randn(2, 20, 8, requires_grad=True) for _ in "qkv"]
    inputs = [*variables, torch.rand(20, 20) < 0.8, torch.tensor(-12345)]
    function = compiled(f)
    found, expected = (
        (y, *torch.autograd.grad(y.square().sum(), variables))
        for y in (function(*inputs), f(*inputs))
    )
    assert_close(found, expected)

"""`opweld.torch`'s fused modules against the same formulas in eager PyTorch."""

import copy

import opweld
import pytest
import torch
from opweld.torch import (
    LayerNormLinear,
    MixtureOfExperts,
    QuantizedLayerNorm,
    QuantizedRMSNorm,
    RMSNormLinear,
)
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from compiling import compiled, fresh  # noqa: F401

LEADING_AXES = [(), (0,), (2,), (5, 7)]


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def with_gradients(y, *leaves):
    """The same gradient comes back for each `y` of one shape."""
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return [y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))]


def compiles():
    return opweld.stats()["compiles"]


def quantized(y, format):
    """The codes, scales and values that the rules of docs/quantization.md give."""
    dtype = torch.float8_e5m2 if format.endswith("e5m2") else torch.float8_e4m3fn
    largest = torch.finfo(dtype).max
    if format.startswith("fp8"):
        scale = largest / y.abs().max() if y.numel() else torch.tensor(1.0)
        codes = (y * scale).clamp(-largest, largest).to(dtype)
        return codes, 1 / scale, codes.float() * (1 / scale)
    width = y.shape[-1]
    blocks = functional.pad(y, (0, -width % 32)).unflatten(-1, (-(-width // 32), 32))
    exponents = (blocks.abs().amax(-1) / largest).log2().ceil()
    scales = exponents.exp2().repeat_interleave(32, -1)[..., :width]
    codes = (y / scales).to(dtype)
    return codes, (exponents + 127).to(torch.uint8), codes.float() * scales


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        (QuantizedRMSNorm, "mxfp8"),
        (QuantizedRMSNorm, "fp8_e5m2"),
        (QuantizedLayerNorm, "mxfp8_e5m2"),
        (QuantizedLayerNorm, "fp8"),
    ],
)
def test_a_norm_gives_codes_and_scales(kind, format):
    norm = randomised(kind(72, format=format))
    counts = []
    for rows in LEADING_AXES:
        x = torch.randn(*rows, 72, requires_grad=True)
        exact = kind.__bases__[-1].forward(norm, x)
        codes, scales, values = quantized(exact.detach(), format)
        result = norm(x)
        assert_close(list(result), [codes, scales])
        leaves = x, *norm.parameters()
        expected = [values, *with_gradients(exact, *leaves)[1:]]
        assert_close(with_gradients(result.dequantize(), *leaves), expected)
        counts.append(compiles())
    assert counts[0] == counts[-1]


class RoundedProduct(torch.autograd.Function):
    """`x @ w.T`, where each of the three products rounds its operands along its own sums."""

    @staticmethod
    def forward(ctx, x, w, rounded):
        ctx.save_for_backward(x, w)
        ctx.product = lambda a, b: rounded(a) @ rounded(b).T
        return ctx.product(x, w)

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return ctx.product(dy, w.T), ctx.product(dy.T, x.T), None


ROUNDINGS = {
    None: lambda x: x,
    "bf32": lambda x: x.bfloat16().float(),
    "mxfp8": lambda x: quantized(x, "mxfp8")[2],
}


@pytest.mark.parametrize(
    ("kind", "precision"),
    [(RMSNormLinear, None), (LayerNormLinear, "bf32"), (RMSNormLinear, "mxfp8")],
)
def test_a_norm_and_a_linear_layer_under_a_policy(kind, precision):
    layer = randomised(kind(40, 19, precision=precision))
    before = compiles()
    for rows in LEADING_AXES:
        x = torch.randn(*rows, 40, requires_grad=True)
        normed = layer.norm(x).reshape(-1, 40)
        y = RoundedProduct.apply(normed, layer.linear.weight, ROUNDINGS[precision])
        leaves = x, *layer.parameters()
        expected = with_gradients(y.reshape(*rows, 19) + layer.linear.bias, *leaves)
        assert_close(with_gradients(layer(x), *leaves), expected)
    assert compiles() == before + 2


def mixed(layer, x, index, shares):
    gate, up = torch.einsum("...kjw,...w->...kj", layer.gate_up.dequantize()[index], x).chunk(2, -1)
    hidden = functional.silu(gate) * up
    return torch.einsum("...kwj,...kj,...k->...w", layer.down.dequantize()[index], hidden, shares)


def experts(format="int4", **options):
    matrices = torch.randn(5, 48, 72) / 8, torch.randn(5, 72, 24) / 5
    return MixtureOfExperts(*matrices, format=format, **options), matrices


def routed(*rows):
    x = torch.randn(*rows, 72, requires_grad=True)
    # The last expert but one is never chosen.
    index = torch.tensor([0, 1, 1, 2, 4])[torch.randint(5, (*rows, 2))]
    return x, index, torch.rand(*rows, 2, requires_grad=True)


def test_a_mixture_of_experts():
    layer, _ = experts("affine4", group=32)
    layer.gate_up.dequantize()
    layer.down.dequantize()
    before = compiles()
    for rows in LEADING_AXES:
        x, index, shares = routed(*rows)
        expected = with_gradients(mixed(layer, x, index, shares), x, shares)
        assert_close(with_gradients(layer(x, index, shares), x, shares), expected)
    assert compiles() == before + 2


def test_an_expert_that_does_not_exist_is_an_error():
    layer, _ = experts("affine4", group=32)
    x, index, shares = routed(3)
    for wrong in (-1, 5):
        with pytest.raises(opweld.Error, match="out of range"):
            layer(x, index.fill_(wrong), shares)


@pytest.mark.parametrize(("format", "error"), [("int8", 0.01), ("fp8", 0.04), ("nvfp4", 0.12)])
@torch.no_grad()
def test_the_formats_of_experts(format, error):
    layer, (gate_up, _) = experts(format)
    assert (layer.gate_up.dequantize() - gate_up).norm() < error * gate_up.norm()
    # Neither a cast of the whole model nor a copy changes its codes.
    moved = copy.deepcopy(layer).bfloat16()
    inputs = routed(9)
    assert_close(moved(*inputs), mixed(layer, *inputs))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = RMSNormLinear(72, 5)
        self.norm = QuantizedLayerNorm(72)
        self.experts, _ = experts()

    def forward(self, x):
        shares, index = self.router(x).softmax(-1).topk(2)
        return x + self.experts(self.norm(x).dequantize(), index, shares)


@pytest.mark.parametrize("backend", ["opweld", "aot_eager"])
def test_they_compile_with_no_graph_break(backend):
    block = Block()
    options = {"fallback": False} if backend == "opweld" else None
    ours = torch.compile(block, backend=backend, options=options, fullgraph=True, dynamic=True)
    for rows in (2, 11):
        x = torch.randn(rows, 72, requires_grad=True)
        leaves = x, *(own for own in block.parameters() if own.requires_grad)
        assert_close(with_gradients(ours(x), *leaves), with_gradients(block(x), *leaves))


@torch.no_grad()
def test_frozen_experts():
    layer, _ = experts()
    inputs = routed(11)
    assert_close(compiled(layer, freeze=True)(*inputs), mixed(layer, *inputs))


def test_bad_arguments_are_named():
    layer, (gate_up, down) = experts()
    x, index, shares = routed(3)
    (slope,) = torch.autograd.grad(RMSNormLinear(72, 8)(x).sum(), x, create_graph=True)
    for call, words in [
        (lambda: QuantizedRMSNorm(8, format="int4"), "one of .mxfp8"),
        (lambda: QuantizedRMSNorm(8)(x), "last axis of 8"),
        (lambda: RMSNormLinear(8, 8, precision="fp7"), "fp7"),
        (lambda: RMSNormLinear(72, 8)(x.double()), "cast the input"),
        (lambda: MixtureOfExperts(down, gate_up), "experts, 2 . inner, width"),
        (lambda: MixtureOfExperts(gate_up, down, group=48), "48"),
        (slope.sum().backward, "no second derivative"),
        (lambda: torch.func.jvp(RMSNormLinear(72, 8), (x,), (x,)), "no forward-mode"),
        (lambda: layer(x, shares, shares), "integers in `top_k_index`"),
        (lambda: layer(x[:2], index, shares), "leading axes of `x`"),
    ]:
        with pytest.raises(opweld.Error, match=words):
            call()

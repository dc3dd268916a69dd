"""Attention with dropout, or with a mask that needs a gradient, as ops that PyTorch traces whole.

PyTorch would spell those calls as products and a softmax, and save the weights. These ops save
only a seed, from which each pass draws the same weights to drop.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from .builder import inverse, wide
from .layout import memory_order
from .whole import is_plain

# A weight is dropped if so many bits of its random number are below this share of their range.
DRAWN_BITS = 32

_OPERANDS = """Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? seed,
    float dropout_p, bool is_causal, float? scale"""
_LIBRARY = torch.library.Library("opweld", "FRAGMENT")
_LIBRARY.define(f"attention({_OPERANDS}) -> Tensor")
_LIBRARY.define(f"attention_backward(Tensor dy, {_OPERANDS}) -> Tensor[]")

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def threshold(p: float) -> int:
    return round(math.ldexp(p, DRAWN_BITS))


def gain(p: float) -> float:
    """What makes up for the weights that are dropped."""
    return 0.0 if p >= 1 else 1 / (1 - p)


def _drawn(seed: Tensor, shape: torch.Size) -> Tensor:
    """The top bits of the IR's `random_bits`, which is SplitMix64."""

    def shifted(x: Tensor, count: int) -> Tensor:
        return (x >> count) & (2 ** (64 - count) - 1)

    steps = torch.arange(1, shape.numel() + 1, device=seed.device).view(shape)
    bits = seed + steps * (0x9E3779B97F4A7C15 - 2**64)
    for count, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ shifted(bits, count)) * (factor - 2**64)
    return shifted(bits ^ shifted(bits, 31), 64 - DRAWN_BITS)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
    seed, p, is_causal, scale = settings
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3).to(wide(x.dtype)) for x in (k, v))
    scores = q.to(k.dtype) @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones_like(scores, dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch._safe_softmax(scores, -1)
    if seed is not None:
        weights = weights * (_drawn(seed, weights.shape) >= threshold(p)) * gain(p)
    return (weights @ v).to(q.dtype)


def _variables(*operands: Tensor | None) -> list[Tensor]:
    return [x for x in operands if x is not None and x.is_floating_point()]


def _attention_backward(dy: Tensor, *args: Any) -> list[Tensor]:
    variables = _variables(*args[:4])
    _, pull_back = torch.func.vjp(lambda *own: _attention(*own, *args[len(own) :]), *variables)[:2]
    return [gradient.contiguous() for gradient in pull_back(dy)]


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    gradients = torch.ops.opweld.attention_backward(dy, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_LIBRARY.impl("attention", _attention, "CompositeExplicitAutograd")
_LIBRARY.impl("attention_backward", _attention_backward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "opweld::attention", lambda q, k, v, *_: q.new_empty(*q.shape[:-1], v.shape[-1]), lib=_LIBRARY
)
torch.library.register_fake(
    "opweld::attention_backward",
    lambda dy, *args: [x.new_empty(x.shape) for x in _variables(*args[:4])],
    lib=_LIBRARY,
)
torch.library.register_autograd(
    "opweld::attention", _backward, setup_context=_remember, lib=_LIBRARY
)


def _substitute(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **settings: Any,
) -> Any:
    def as_pytorch_does() -> Any:
        return _SDPA._op_dk(_COMPOSITE, q, k, v, attn_mask, dropout_p, is_causal, **settings)

    learns_mask = attn_mask is not None and attn_mask.requires_grad
    is_served = (
        (dropout_p != 0 or learns_mask)
        and all(is_plain(x) for x in (q, k, v, attn_mask) if x is not None)
        and q.dim() == k.dim() >= 3
        and q.shape[:-3] == k.shape[:-3]
        and k.shape[:-2] == v.shape[:-2]
        and q.shape[-3] >= k.shape[-3] > 0
    )
    if not is_served:
        return as_pytorch_does()
    # PyTorch's result is not used, but it checks the arguments and shows the layout.
    with disable_proxy_modes_tracing():
        order = memory_order(as_pytorch_does())
    seed = torch.randint(2**62, (), device=q.device) if dropout_p else None
    scale = settings.get("scale")
    y = torch.ops.opweld.attention(q, k, v, attn_mask, seed, dropout_p, is_causal, scale)
    return y.permute(order).contiguous().permute(inverse(order))


@contextmanager
def keeping_whole() -> Iterator[None]:
    """To be entered while Dynamo's graph is traced.

    It takes the op's place in the dispatcher, and so gets `nn.MultiheadAttention`'s calls too.
    """
    before = dict(_SDPA.py_kernels)
    _SDPA.py_kernels[_COMPOSITE] = _substitute
    _SDPA._dispatch_cache.clear()
    try:
        yield
    finally:
        _SDPA.py_kernels.clear()
        _SDPA.py_kernels.update(before)
        _SDPA._dispatch_cache.clear()

"""The fused ops that `torch.nn`'s attention and encoder layers turn into when they only infer."""

import math
from typing import Any

import torch

from ..builder import Value
from .table import Context, lowers

# The `mask_type` of a mask with a row for each sample, which hides padding.
_BY_SAMPLE = 1


def _linear(x: Value, weight: Value, bias: Value) -> Value:
    return (x.wide().op("matmul", weight.permute([1, 0]).wide()) + bias).to(x.dtype)


@lowers("_native_multi_head_attention")
def multi_head_attention(
    g: Context,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    weight: Value,
    bias: Value,
    mask: Value | None,
    needs_weights: bool,
    averages_weights: bool,
    mask_type: int | None,
) -> tuple[Value, Value]:
    def project(x: Value, part: int) -> Value:
        x = _linear(x, *(whole.slice(0, part * width, width) for whole in (qkv_weight, qkv_bias)))
        return x.with_axes(2, 1, heads, width // heads).permute([0, 2, 1, 3])

    q, k, v = map(project, (query, key, value), range(3))
    # Any entry of the mask but zero hides its score.
    masks = [] if mask is None else [~mask.to(torch.bool)]
    masks = [m.with_axes(1, 0, 1, 1) if mask_type == _BY_SAMPLE else m for m in masks]
    mixed = q.op("attention", k, v, *masks, nan_rows="keep").permute([0, 2, 1, 3])
    y = _linear(mixed.with_axes(2, 2, width), weight, bias)
    if not needs_weights:
        return y, g.operand(0, y.dtype)
    scores = q.wide().op("matmul", k.permute([0, 1, 3, 2]).wide()) / math.sqrt(width // heads)
    weights = (masks[0].select(scores, -math.inf) if masks else scores).op("softmax")
    return y, weights.reduce("mean", [1]) if averages_weights else weights


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(g: Context, x: Value, *args: Any) -> Value:
    attention, (uses_gelu, norms_first, eps) = args[:6], args[6:9]
    first_norm, second_norm, up, down, (mask, mask_type) = zip(args[9::2], args[10::2], strict=True)

    def attend(x: Value) -> Value:
        settings: list[Any] = [*attention, mask, False, False, mask_type]
        return multi_head_attention(g, x, x, x, *settings)[0]

    def feed(x: Value) -> Value:
        return _linear(_linear(x, *up).op("gelu" if uses_gelu else "relu"), *down)

    for block, norm in ((attend, first_norm), (feed, second_norm)):
        if norms_first:
            x += block(x.op("layer_norm", *norm, eps=eps))
        else:
            x = (x + block(x)).op("layer_norm", *norm, eps=eps)
    return x

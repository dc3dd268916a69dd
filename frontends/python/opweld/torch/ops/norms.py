"""The norms, each as the IR's op of that name.

Their statistics are spelled as that op's expansion spells them, so that one kernel gives both.
"""

from collections.abc import Iterable
from typing import Any

from ..builder import Dim, Value
from .table import Context, lowers


def _parameters(x: Value, weight: Value | None, bias: Value | None) -> list[Value]:
    if bias is None:
        return [] if weight is None else [weight]
    return [x.g.operand(1, bias.dtype) if weight is None else weight, bias]


def _statistics(x: Value, axes: Iterable[int], eps: float) -> tuple[Value, Value]:
    """The mean, and the reciprocal of the standard deviation."""
    x, axes = x.wide(), list(axes)
    mean = x.reduce("mean", axes)
    deviations = x - mean
    return mean, 1 / ((deviations * deviations).reduce("mean", axes) + eps).op("sqrt")


@lowers("native_layer_norm")
def layer_norm(
    g: Context, x: Value, shape: list[Dim], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    axis = x.rank - len(shape)
    y = x.op("layer_norm", *_parameters(x, weight, bias), axis=axis, eps=eps)
    mean, scale = _statistics(x, range(axis, x.rank), eps)
    # PyTorch's mean of no elements is 0 here.
    return y, g.operand(0, x.dtype) if 0 in shape else mean, scale


@lowers("native_group_norm")
def group_norm(
    g: Context, x: Value, weight: Value | None, bias: Value | None, *sizes: Any
) -> tuple[Value, ...]:
    *_, groups, eps = sizes
    y = x.op("group_norm", *_parameters(x, weight, bias), groups=groups, eps=eps)
    grouped = x.with_axes(1, 1, groups, x.shape[1] // groups)
    return y, *_statistics(grouped, range(2, grouped.rank), eps)


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm(
    g: Context, x: Value, weight: Value | None, bias: Value | None, *settings: Any
) -> tuple[Value, ...]:
    eps = settings[-1]
    y = x.op("batch_norm", *_parameters(x, weight, bias), eps=eps)
    return y, *_statistics(x, [0, *range(2, x.rank)], eps)


@lowers("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    g: Context,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    y = x.op("frozen_batch_norm", mean, variance, *_parameters(x, weight, bias), eps=eps)
    # On the CPU, the saved statistics are empty.
    if g.results[1] and g.results[1].shape == (0,):
        return y, g.operand(0, x.dtype), g.operand(0, x.dtype)
    return y, mean, 1 / (variance.wide() + eps).op("sqrt")


@lowers("_native_batch_norm_legit_functional")
def tracking_batch_norm(
    g: Context,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Value, ...]:
    if not training:
        return *frozen_batch_norm(g, x, weight, bias, mean, variance, momentum, eps), mean, variance
    return (
        *batch_norm(g, x, weight, bias, eps),
        x.op("running_mean", mean, momentum=momentum),
        x.op("running_variance", variance, momentum=momentum),
    )

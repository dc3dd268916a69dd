"""The norms, each as the IR's op of that name.

Their statistics are spelled as that op's expansion spells them, so that one kernel gives both.
"""

from collections.abc import Iterable
from typing import Any

from ..builder import Dim, Value, channels_last, inverse, product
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
    parameters = _parameters(x, weight, bias)
    if x.has_channels_last:
        order = channels_last(x.rank)
        x = x.permute(order)
        y = x.op("group_norm", *parameters, groups=groups, axis=-1, eps=eps).permute(inverse(order))
        grouped = x.with_axes(x.rank - 1, 1, groups, x.shape[-1] // groups)
        return y, *_statistics(grouped, [*range(1, x.rank - 1), x.rank], eps)
    y = x.op("group_norm", *parameters, groups=groups, eps=eps)
    grouped = x.with_axes(1, 1, groups, x.shape[1] // groups)
    return y, *_statistics(grouped, range(2, grouped.rank), eps)


@lowers("native_group_norm_backward")
def group_norm_backward(
    g: Context, dy: Value, x: Value, mean: Value, rstd: Value, weight: Value | None, *sizes: Any
) -> list[Value]:
    """By way of sums for each channel, which suit either layout."""
    *_, groups, _ = sizes
    images, channels = x.shape[:2]
    width, places = channels // groups, range(2, x.rank)

    def by_channel(statistic: Value) -> Value:
        each = statistic.wide().reshape(images, groups, 1).broadcast([images, groups, width])
        return each.reshape(images, channels, *[1] * len(places))

    def group_mean(sums: Value) -> Value:
        totals = sums.reshape(images, groups, width).reduce("sum", [2])
        return by_channel(totals / g.operand(width * product(x.shape[2:]), totals.dtype))

    dy, rstd, deviations = dy.wide(), by_channel(rstd), x.wide() - by_channel(mean)
    sums, moments = dy.reduce("sum", places), (dy * deviations).reduce("sum", places) * rstd
    gain = 1 if weight is None else weight.wide().along(1, x.rank)
    slope = group_mean(moments * gain) * rstd * rstd
    dx = dy * (rstd * gain) - deviations * slope - group_mean(sums * gain) * rstd
    return [dx, moments.reduce("sum", [0]), sums.reduce("sum", [0])]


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

"""Convolution and pooling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..._native import Size
from ..builder import Shape, UnsupportedError, Value, channels_last, inverse, product
from .table import Context, lowers

# Up to 3x3, the position of a maximum is found tap by tap, which works in any layout.
_MOST_SPELLED_TAPS = 9


def _each(given: Sequence[Any] | int, rank: int) -> list[Any]:
    """One number stands for one for each axis."""
    listed = [given] if isinstance(given, int) else list(given)
    return listed * rank if len(listed) == 1 else listed


def _convolution(
    settings: Sequence[Any], x: Value, filters: Value, bias: Value | None = None
) -> Value:
    stride, padding, dilation, transposed, extra, groups = settings
    rank = x.rank - 2
    pads = _each(padding, rank)
    steps = {"strides": _each(stride, rank), "dilations": _each(dilation, rank), "groups": groups}
    others = [filters] if bias is None else [filters, bias.to(x.dtype)]
    if not transposed:
        return x.pad([(amount, amount) for amount in pads]).op("conv", *others, **steps)
    crops = [(amount, amount - more) for amount, more in zip(pads, _each(extra, rank), strict=True)]
    return x.op("conv_transpose", *others, crops=crops, **steps)


@lowers("convolution")
def convolution(g: Context, x: Value, filters: Value, bias: Value | None, *settings: Any) -> Value:
    return _convolution(settings, x, filters, bias)


@lowers("convolution_backward")
def convolution_backward(
    g: Context, dy: Value, x: Value, filters: Value, bias_sizes: Any, *settings: Any
) -> tuple[Value, ...]:
    gradients = g.gradients(partial(_convolution, settings[:-1]), [x, filters], dy)
    return *gradients, dy.wide().reduce("sum", [0, *range(2, dy.rank)])


class _Pooling(NamedTuple):
    """The windows over the last axes of a tensor."""

    window: list[int]
    strides: list[int]
    padding: list[int]
    dilations: list[int]
    # The number of windows on each axis, which settles `ceil_mode`.
    counts: Shape

    @staticmethod
    def of(counts: Shape, window: Any, stride: Any, padding: Any, dilation: Any = 1) -> "_Pooling":
        window, strides, padding, dilations = (
            _each(given, len(counts)) for given in (window, stride or window, padding, dilation)
        )
        return _Pooling(window, strides, padding, dilations, counts)

    def padded(self, x: Value, fill: float) -> Value:
        pads = [
            (before, (count - 1) * stride + (length - 1) * dilation + 1 - before - size)
            for length, stride, before, dilation, count, size in zip(
                *self, x.shape[-len(self.window) :], strict=True
            )
        ]
        return x.pad(pads, fill)

    def pool(self, op: str, x: Value, fill: float) -> Value:
        steps = {"strides": self.strides, "dilations": self.dilations}
        return self.padded(x, fill).op(op, window=self.window, **steps)

    def taps(self, x: Value, fill: float) -> list[Value]:
        """For each entry of a window, in order, that entry of every window."""
        taps, first = [self.padded(x, fill)], x.rank - len(self.window)
        for axis, (length, step, _, dilation, count) in enumerate(zip(*self, strict=True), first):
            taps = [
                x.op("slice", axis=axis, start=tap * dilation, len=count, step=step)
                for x in taps
                for tap in range(length)
            ]
        return taps

    def windows(self, x: Value, fill: float) -> Value:
        x, first = self.padded(x, fill), x.rank - len(self.window)
        for number, (length, stride, _, dilation, _) in enumerate(zip(*self, strict=True)):
            x = x.op("window", axis=first + number, len=length, stride=stride, dilation=dilation)
        return x


def _columns(settings: Sequence[Any], x: Value) -> Value:
    """`[.., channels, taps down, taps across, places down, places across]`."""
    window, dilations, padding, strides = (_each(given, 2) for given in settings)
    x, first = x.pad([(amount, amount) for amount in padding]), x.rank - 2
    for axis, (length, step, dilation) in enumerate(
        zip(window, strides, dilations, strict=True), first
    ):
        x = x.op("window", axis=axis, len=length, stride=step, dilation=dilation)
    return x.permute([*range(first), first + 2, first + 3, first, first + 1])


@lowers("im2col")
def im2col(g: Context, x: Value, *settings: Any) -> Value:
    return _columns(settings, x).reshape(*g.result.shape)


@lowers("col2im")
def col2im(g: Context, columns: Value, _: Any, *settings: Any) -> Value:
    if not columns.dtype.is_floating_point:
        raise UnsupportedError(f"of {columns.dtype}")
    image = g.operand(0, columns.dtype).broadcast(g.result.shape)
    return g.gradients(partial(_columns, settings), [image], columns)[0]


def _max_pool(rank: int, g: Context, x: Value, *settings: Any) -> tuple[Value, Value]:
    pooling = _Pooling.of(g.result.shape[-rank:], *settings[:-1])
    lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    greatest = pooling.pool("max_pool", x, lowest)

    plane = x.shape[-rank:]
    if math.prod(pooling.window) <= _MOST_SPELLED_TAPS:
        # PyTorch takes the last NaN, or else the first maximum. -1 stands for none so far.
        chosen = g.operand(-1, torch.int64)
        places = pooling.taps(g.iota(product(plane)).reshape(*plane), -1)
        for entry, place in zip(pooling.taps(x, lowest), places, strict=True):
            is_first = entry.eq(greatest) & (chosen < 0)
            chosen = (is_first | entry.ne(entry)).select(place, chosen)
        return greatest, chosen

    # The same, as the highest of these priorities.
    offsets = pooling.windows(g.iota(product(plane)).reshape(*plane), -1)
    entries = pooling.windows(x, lowest)
    is_greatest = entries.eq(greatest.with_axes(x.rank, 0, *[1] * rank)) & (offsets >= 0)
    priority = entries.ne(entries).select(offsets, is_greatest.select(-offsets, -(2**62)))
    return greatest, abs(priority.reduce("max", range(x.rank, entries.rank)))


def _max_pool_backward(rank: int, g: Context, dy: Value, x: Value, *settings: Any) -> Value:
    indices, dy = settings[-1], dy.wide()
    area = product(x.shape[-rank:])
    zeros = g.operand(0, dy.dtype).broadcast([x.count])
    if x.rank == rank + 2 and indices.has_channels_last:
        # So do the images around them.
        moved = channels_last(x.rank)
        images, channels = x.shape[:2]
        starts = (g.iota(images) * area).along(0, x.rank)
        offsets = (indices.permute(moved) + starts) * channels + g.iota(channels)
        sums = zeros.op("scatter", offsets, dy.permute(moved), update="add")
        return sums.reshape(*(x.shape[axis] for axis in moved)).permute(inverse(moved))
    starts = (g.iota(product(x.shape[:-rank])) * area).reshape(*x.shape[:-rank], *[1] * rank)
    offsets = (indices + starts).reshape(*dy.shape)
    return zeros.op("scatter", offsets, dy, update="add").reshape(*x.shape)


def _avg_pool(counts: Shape, settings: Sequence[Any], x: Value) -> Value:
    window, stride, padding, ceil_mode, counts_padding, divisor = settings
    pooling, g = _Pooling.of(counts, window, stride, padding), x.g
    mean = pooling.pool("avg_pool", x.wide(), 0)
    if divisor is not None:
        return mean * float(math.prod(pooling.window) / divisor)
    if not ceil_mode and (counts_padding or not any(pooling.padding)):
        return mean
    for axis, (length, step, pad, _, count) in enumerate(zip(*pooling, strict=True), -len(counts)):
        margin, start = (pad if counts_padding else 0), g.iota(count) * step - pad
        inside = (start + length).min(x.shape[axis] + margin) - start.max(-margin)
        mean *= (length / inside.to(mean.dtype)).along(x.rank + axis, x.rank)
    return mean


def _adaptive_avg_pool(counts: Shape, settings: Sequence[Any], x: Value) -> Value:
    g, x = x.g, x.wide()
    for axis, count in enumerate(counts, x.rank - len(counts)):
        size = x.shape[axis]
        if count == 0:
            x = x.slice(axis, 0, 0)
        elif size // count * count == size:
            x = x.with_axes(axis, 1, count, size // count).op("reduce_mean", axes=[axis + 1])
        else:
            number = g.iota(count).reshape(count, 1)
            start, end = number * size / count, ((number + 1) * size + (count - 1)) / count
            entries = start + g.iota(Size.min(size // count + 2, size))
            trailing = [1] * (x.rank - axis - 1)
            terms = x.op("gather", entries.min(size - 1), axis=axis)
            terms = (entries < end).with_axes(2, 0, *trailing).select(terms, 0)
            x = terms.op("reduce_sum", axes=[axis + 1]) / (end - start).reshape(count, *trailing)
    return x


def _averaging(name: str, rank: int, pool: Any) -> None:
    @lowers(name)
    def forward(g: Context, x: Value, *settings: Any) -> Any:
        return pool(g.result.shape[-rank:], settings, x)

    @lowers(f"{name}_backward")
    def backward(g: Context, dy: Value, x: Value, *settings: Any) -> Value:
        return g.gradients(partial(pool, dy.shape[-rank:], settings), [x], dy)[0]


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    _averaging(f"avg_pool{_rank}d", _rank, _avg_pool)
    _averaging(f"_adaptive_avg_pool{_rank}d", _rank, _adaptive_avg_pool)

"""Ops that choose elements by their values: sorts, and masks, whose counts only a call tells."""

from typing import Any

import torch

from ..builder import Dim, Value, product
from .table import Context, lowers, with_axis


def _sorted(x: Value, dim: int, descending: bool, count: Dim | None) -> tuple[Value, Value]:
    """The first `count` entries along `dim`, and where they were."""
    x, axis = with_axis(x, dim)
    count = x.shape[axis] if count is None else count
    order = x.op("argsort", axis=axis, descending=descending, len=count)
    offsets = order * product(x.shape[axis + 1 :])
    for other, size in enumerate(x.shape):
        if other != axis:
            offsets += (x.g.iota(size) * product(x.shape[other + 1 :])).along(other, x.rank)
    return x.reshape(x.count).op("gather", offsets), order


@lowers("sort")
def sort(g: Context, x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    return _sorted(x, dim, descending, None)


@lowers("sort.stable")
def stable_sort(
    g: Context, x: Value, stable: Any, dim: int, descending: bool
) -> tuple[Value, Value]:
    return _sorted(x, dim, descending, None)


@lowers("topk")
def topk(g: Context, x: Value, k: Dim, dim: int, largest: bool, _: bool) -> tuple[Value, Value]:
    return _sorted(x, dim, largest, k)


def _offsets(mask: Value) -> Value:
    """Those at which the mask is set, in order."""
    g, size = mask.g, mask.count
    is_set = mask.reshape(size).to(torch.bool)
    ones = is_set.to(torch.int64)
    count = g.bind_size(ones.reduce("sum", [0]).reshape())
    # The others all go to a last slot, which is dropped.
    slots = is_set.select(ones.op("cumsum") - 1, size)
    empty = g.operand(0, torch.int64).broadcast([size + 1])
    return empty.op("scatter", slots, g.iota(size)).slice(0, 0, count)


def coordinates(mask: Value) -> list[Value]:
    """For each axis of the mask, where its set entries are."""
    offsets = _offsets(mask)
    found = []
    for size in reversed(mask.shape[1:]):
        outer = offsets / mask.g.operand(size, torch.int64).max(1)
        found.append(offsets - outer * size)
        offsets = outer
    return [offsets, *reversed(found)]


@lowers("nonzero")
def nonzero(g: Context, x: Value) -> Value:
    first, *others = (column.with_axes(1, 0, 1) for column in coordinates(x))
    return first.op("concat", *others, axis=1).slice(1, 0, x.rank)


@lowers("masked_select")
def masked_select(g: Context, x: Value, mask: Value) -> Value:
    shape = g.elementwise("select", mask, x, x).shape
    return x.broadcast(shape).reshape(product(shape)).op("gather", _offsets(mask.broadcast(shape)))

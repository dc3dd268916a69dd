"""Ops that read or write at indices that are data. An index out of range fails the call."""

from collections.abc import Sequence
from typing import Any

import torch

from ..builder import Dim, Operand, Shape, UnsupportedError, Value, inverse, product
from .division import floor_divide
from .selection import coordinates
from .table import Context, lowers, with_axis


def _from_front(index: Value) -> Value:
    """For the ops that refuse a negative index. opweld counts a signed one from the end."""
    return index.to(torch.int64).to(torch.uint64)


def _checked(index: Value, size: Dim) -> Value:
    """The position that an index stands for. If it has none, the call fails with it and `size`."""
    return index.g.iota(size).op("gather", index)


def _offsets(indices: Sequence[Value], sizes: Sequence[Dim]) -> Value:
    """Row-major offsets into axes of these sizes."""
    if len(indices) == 1:
        return indices[0]
    offset = indices[0].g.operand(0, torch.int64)
    for index, size in zip(indices, sizes, strict=True):
        offset = offset * size + _checked(index, size)
    return offset


@lowers("index_select")
def index_select(g: Context, x: Value, dim: int, index: Value) -> Value:
    x, axis = with_axis(x, dim)
    return x.op("gather", _from_front(index.at_least(1)), axis=axis)


@lowers("embedding")
def embedding(g: Context, table: Value, index: Value, *_: Any) -> Value:
    return table.op("gather", _from_front(index), axis=0)


class _Indexed:
    """`x[indices]`, as one gather along the indexed axes, brought together and flattened."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        indices = _without_masks(indices)
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if not given:
            raise UnsupportedError("no index")
        axes = list(given)
        # NumPy's rule: indexed axes that are apart go first.
        are_adjacent = axes[-1] - axes[0] + 1 == len(axes)
        self.axis = axes[0] if are_adjacent else 0
        self.perm = sorted(range(x.rank), key=lambda axis: not are_adjacent and axis not in axes)
        self.moved, sizes = x.permute(self.perm), [x.shape[axis] for axis in axes]
        self.flat = self.moved.with_axes(self.axis, len(axes), product(sizes))
        self.offsets = _offsets(list(given.values()), sizes)


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(indices: Sequence[Value | None]) -> list[Value | None]:
    """A mask stands for an index on each of its axes."""
    spelled: list[Value | None] = []
    for index in indices:
        spelled += coordinates(index) if index is not None and _is_mask(index) else [index]
    return spelled


@lowers("index.Tensor _unsafe_index.Tensor")
def index(g: Context, x: Value, indices: list[Value | None]) -> Value:
    at = _Indexed(x, indices)
    return at.flat.op("gather", at.offsets, axis=at.axis)


@lowers("index_put _unsafe_index_put")
def index_put(
    g: Context, x: Value, indices: list[Value | None], values: Value, accumulate: bool
) -> Value:
    values = values.to(x.dtype)
    if accumulate:
        x, values = _summable(x), _summable(values)
    *skipped, mask = indices
    if (
        mask is not None
        and _is_mask(mask)
        and values.count == 1
        and all(i is None for i in skipped)
    ):
        mask = mask.to(torch.bool).with_axes(
            mask.rank, 0, *[1] * (x.rank - len(skipped) - mask.rank)
        )
        return mask.select(x + values.reshape() if accumulate else values.reshape(), x)
    at = _Indexed(x, indices)
    shape = (*at.flat.shape[: at.axis], *at.offsets.shape, *at.flat.shape[at.axis + 1 :])
    values = values.with_axes(0, max(values.rank - len(shape), 0)).matching(shape)
    flat = at.flat.op(
        "scatter", at.offsets, values, axis=at.axis, update="add" if accumulate else "set"
    )
    return flat.reshape(*at.moved.shape).permute(inverse(at.perm))


def _summable(x: Value) -> Value:
    return x.to(torch.int64) if x.dtype == torch.bool else x.wide()


def _offsets_along(shape: Shape, axis: int, index: Value) -> Value:
    """Into `shape`: at each place of `index`, that place with the entry there on `axis`."""
    g = index.g
    offsets = _checked(_from_front(index), shape[axis]) * product(shape[axis + 1 :])
    for other, length in enumerate(index.shape):
        if other != axis and length != 1:
            offsets += (g.iota(length) * product(shape[other + 1 :])).along(other, len(shape))
    return _from_front(offsets)


def _as_lines(x: Value, axis: int, index: Value) -> tuple[Value, Value]:
    """`x` as lines, and the line that each place of `index` names.

    An index that was expanded over the last axes names whole lines, and any other elements.
    """
    first = x.rank
    if index.repeated is not None:
        while first - 1 > axis and (index.repeated.shape[first - 1], index.shape[first - 1]) == (
            1,
            x.shape[first - 1],
        ):
            first -= 1
    if first < x.rank and index.repeated is not None:
        index = index.repeated.with_axes(first, x.rank - first).broadcast(index.shape[:first])
    lines = x.with_axes(0, first, product(x.shape[:first]))
    return lines, _offsets_along(x.shape[:first], axis, index)


@lowers("gather")
def gather(g: Context, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    if index.count == 0:
        return g.operand(0, x.dtype)
    x, axis = with_axis(x, dim)
    lines, offsets = _as_lines(x, axis, index.at_least(1))
    return lines.op("gather", offsets)


@lowers("scatter.src scatter.value")
def scatter(
    g: Context, x: Value, dim: int, index: Value, source: Operand, update: str = "set"
) -> Value:
    if index.count == 0:
        return x
    (x, axis), index, values = with_axis(x, dim), index.at_least(1), g.operand(source, x.dtype)
    for other, length in enumerate(index.shape[: values.rank]):
        values = values.slice(other, 0, length)
    if update in ("add", "mul"):
        x, values = _summable(x), _summable(values)
    is_one_hot = index.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if update == "set" and is_one_hot and x.repeated is not None:
        # As a cross-entropy's gradient has it. In this form it is never stored.
        chosen = _checked(_from_front(index), x.shape[axis])
        return g.iota(x.shape[axis]).along(axis, x.rank).eq(chosen).select(values, x)
    lines, offsets = _as_lines(x, axis, index)
    return lines.op("scatter", offsets, values, update=update).reshape(*x.shape)


@lowers("scatter_add")
def scatter_add(g: Context, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(g, x, dim, index, source, "add")


@lowers("scatter.reduce scatter.value_reduce")
def scatter_with(g: Context, x: Value, dim: int, index: Value, source: Operand, how: str) -> Value:
    return scatter(g, x, dim, index, source, "add" if how == "add" else "mul")


@lowers("scatter_reduce.two")
def scatter_reduce(
    g: Context, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool
) -> Value:
    update = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}[how]
    if not include_self:
        # One of its own updates leaves an entry's extreme as it is.
        x = scatter(g, x, dim, index, {"add": 0, "mul": 1}.get(update, source))
    result = scatter(g, x, dim, index, source, update)
    if how != "mean":
        return result
    counts = g.operand(int(include_self), torch.int64).broadcast(x.shape)
    counts = scatter(g, counts, dim, index, 1, "add").max(1)
    if result.dtype.is_floating_point:
        return result / counts
    return floor_divide(result.to(torch.int64), counts)


@lowers("masked_scatter")
def masked_scatter(g: Context, x: Value, mask: Value, source: Value) -> Value:
    shape = g.result.shape
    mask = mask.broadcast(shape).reshape(product(shape))
    # Entries outside the mask read a spare first one, since the source may be empty.
    positions = mask.select(mask.to(torch.int64).op("cumsum"), 0)
    taken = source.reshape(source.count).pad([(1, 0)]).op("gather", positions)
    return mask.reshape(*shape).select(taken.reshape(*shape), x)

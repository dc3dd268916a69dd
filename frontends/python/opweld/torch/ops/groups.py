"""Products in which each run of rows has a matrix of its own, as in a mixture of experts.

The rows are sorted by group, and `ends` has the row at which each group ends. Every size of the IR
is the same for a whole batch, so the groups are cut into tiles of one height:

    rows    a a a a a b c c c          ends = [5, 6, 9]
    tiles   a a a | a a . | b . . | c c c

One batched product then multiplies each tile by the matrix that it gathers, and a last gather drops
the padding. Where there are only a few rows, each is a tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._native import Size
from ..builder import Dim, UnsupportedError, Value
from .products import times
from .table import LOWERINGS, Context, lowers
from .weights import Weights, turned, weights_of

# Up to so many rows for each group, reading a matrix for each row is quicker than packing it.
_FEW_ROWS_PER_GROUP = 2
# Packing a matrix takes a CPU about as long as multiplying so many rows by it.
_PACKING_IN_ROWS = 32
# The heights that a CPU chooses among. A register tile has 4 to 12 rows, and a block 192.
_HEIGHTS = (*range(4, 48, 4), *range(48, 192, 12), *range(192, 2048, 192))
# On a GPU, a height lies between those of the tensor cores' least and usual tiles.
_GPU_HEIGHTS = (16, 128)

# From the rows of each tile, [tiles, height, k], and the tiles' groups, to [tiles, height, n].
ByTile = Callable[[Value, Value], Value]


class _Groups(NamedTuple):
    starts: Value
    ends: Value

    @staticmethod
    def of(ends: Value, rows: Dim) -> "_Groups":
        ends = ends.to(torch.int64).max(0).min(rows)
        starts = ends.pad([(1, 0)]).slice(0, 0, ends.shape[0])
        return _Groups(starts.min(ends), ends)

    def holding(self, count: Dim) -> tuple[Value, Value]:
        """The group of each of the first `count` positions, and whether it is in one at all."""
        g = self.ends.g
        passed = (self.ends <= g.iota(count).along(0, 2)).to(torch.int64)
        group = passed.reduce("sum", [1]).reshape(count)
        return group.min(self.ends.shape[0] - 1), group < self.ends.shape[0]


def by_group(g: Context, x: Value, ends: Value, function: ByTile) -> Value:
    """Applies `function` to the rows of `x`. Those after the last group give zeros."""
    rows = x.shape[0]
    groups = _Groups.of(ends, rows)
    # If the row count is a symbol, the graph has both forms, and a call gives one of them no rows.
    has_many = Size.min(Size.max(rows - _FEW_ROWS_PER_GROUP * ends.shape[0], 0), 1)
    parts = []
    if has_many != 1:
        parts.append(_row_by_row(x, rows * (1 - has_many), groups, function))
    if has_many != 0:
        parts.append(_in_tiles(g, x, rows * has_many, groups, function))
    return g.add("concat", *parts, axis=0).reshape(rows, parts[0].shape[1])


def _row_by_row(x: Value, rows: Dim, groups: _Groups, function: ByTile) -> Value:
    group, is_in_one = groups.holding(rows)
    y = function(x.slice(0, 0, rows).with_axes(1, 0, 1), group)
    return is_in_one.along(0, 2).select(y.with_axes(1, 1), 0)


def _in_tiles(g: Context, x: Value, rows: Dim, groups: _Groups, function: ByTile) -> Value:
    counts = groups.ends - groups.starts
    tiles, height = _tiling(g, counts, rows)
    tile_counts = (counts + (height - 1)) / g.operand(height, torch.int64).max(1)
    tile_ends = tile_counts.op("cumsum")
    tile_starts = tile_ends - tile_counts
    # What is added to a row's number to give its place among the rows of all the tiles.
    shifts = tile_starts * height - groups.starts

    group, _ = _Groups(tile_starts, tile_ends).holding(tiles)
    places = g.iota(tiles).along(0, 2) * height + g.iota(height)
    sources = places - shifts.op("gather", group).along(0, 2)
    is_row = sources < groups.ends.op("gather", group).along(0, 2)
    tiled = is_row.with_axes(2, 0, 1).select(x.op("gather", is_row.select(sources, 0)), 0)
    y = function(tiled, group)

    group, is_in_one = groups.holding(rows)
    places = is_in_one.select(g.iota(rows) + shifts.op("gather", group), 0)
    y = y.with_axes(0, 2, tiles * height).op("gather", places)
    return is_in_one.along(0, 2).select(y, 0)


def _tiling(g: Context, counts: Value, rows: Dim) -> tuple[Dim, Dim]:
    """The number of tiles, and their height."""
    if g.device.type != "cpu":
        # Sizes from data would make the host wait, so there are tiles enough for any counts.
        least, most = _GPU_HEIGHTS
        height = Size.min(Size.max(rows // counts.shape[0] // least * least, least), most)
        return Size.min(rows // height + counts.shape[0], rows), height
    heights = g.constant(torch.tensor(_HEIGHTS, device="cpu"))
    column = heights.along(0, 2)
    tiles = ((counts + (column - 1)) / column).reduce("sum", [1]).reshape(len(_HEIGHTS))
    best = (tiles * (heights + _PACKING_IN_ROWS)).op("argmin", axis=0)
    count = tiles.op("gather", best).max(1).min(rows)
    return g.bind_size(count), g.bind_size(heights.op("gather", best))


def times_picked(a: Value, weights: Weights, group: Value) -> Value:
    """Each matrix of the batch `a`, times the one of the weights that `group` names."""
    rows, lies_in_rows, scale = weights
    if scale is not None:
        scale = scale.broadcast([*rows.shape[:-1], 1]).op("gather", group)
    return times(a, Weights(rows.op("gather", group), lies_in_rows, scale), a.dtype)


def _rows_by_group(g: Context, a: Value, b: Value, ends: Value) -> Value:
    """[rows, k] and [groups, k, n] give [rows, n]."""
    weights = weights_of(g, b)
    if g.tensor_of(b) is not None:
        # Gathered floats are not packed when compiling, so constants too are read as they lie.
        weights = weights._replace(lies_in_rows=True)
    return by_group(g, a, ends, lambda tiles, group: times_picked(tiles, weights, group))


def _sums_by_group(g: Context, a: Value, b: Value, ends: Value) -> Value:
    """[rows, m] and [rows, n] give [groups, m, n], as the gradient of the matrices needs."""

    def one(trip: Value, a: Value, b: Value, starts: Value, ends: Value) -> list[Value]:
        start = starts.op("gather", trip)
        count = trip.g.bind_size(ends.op("gather", trip) - start)
        own = trip.g.iota(count) + start
        return [turned(a.op("gather", own)).op("matmul", b.op("gather", own))]

    b = b.matching(a.shape[:1] + b.shape[1:])
    (sums,) = g.loop(ends.shape[0], [], [a, b, *_Groups.of(ends, a.shape[0])], one)
    return sums


@lowers("_grouped_mm")
def grouped_product(
    g: Context, a: Value, b: Value, ends: Value | None, bias: Value | None = None, *_: Any
) -> Value:
    if bias is not None:
        raise UnsupportedError("with a bias")
    if ends is None:
        return times(a, weights_of(g, b), a.dtype)
    if ends.shape[0] == 0:
        return g.operand(0, a.dtype)
    if b.rank == 3:
        return _rows_by_group(g, a, b, ends)
    if a.rank == 3:
        return turned(_rows_by_group(g, turned(b), turned(a), ends))
    return _sums_by_group(g, turned(a), b, ends)


def _grouped_gradients(g: Context, a: Value, b: Value, ends: Value, dy: Value) -> list[Value]:
    da = _rows_by_group(g, dy, turned(b), ends)
    # The gradient of the matrices lies in memory as they do.
    if b.stored is not None:
        return [da, turned(_sums_by_group(g, dy, a, ends))]
    return [da, _sums_by_group(g, a, dy, ends)]


# Hugging Face's models call these in place of `_grouped_mm` for any dtype but bfloat16.
LOWERINGS["transformers.grouped_mm_fallback.default"] = _rows_by_group
LOWERINGS["transformers.grouped_mm_fallback_backward.default"] = _grouped_gradients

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
from .weights import turned, weights_of

# Up to so many rows for each group, reading a matrix for each row is quicker than packing it.
_FEW_ROWS_PER_GROUP = 2
# Packing a matrix takes a CPU about as long as multiplying so many rows by it.
_PACKING_IN_ROWS = 32
# A CPU chooses among the multiples of the one up to the other, the rows of a product's block. For
# taller tiles the product would pack all the gathered matrices ahead, and so store them.
_HEIGHT_STEP = 4
_TALLEST = 192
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


class _RowByRow:
    def __init__(self, groups: _Groups, rows: Dim) -> None:
        self.rows = rows
        self.group, self.is_in_one = groups.holding(rows)

    def apply(self, x: Value, function: ByTile) -> Value:
        y = function(x.slice(0, 0, self.rows).with_axes(1, 0, 1), self.group)
        return self.is_in_one.along(0, 2).select(y.with_axes(1, 1), 0)


class _InTiles:
    def __init__(self, g: Context, groups: _Groups, rows: Dim) -> None:
        counts = groups.ends - groups.starts
        tiles, height = _tiling(g, counts, rows)
        tile_counts = (counts + (height - 1)) / g.operand(height, torch.int64).max(1)
        tile_ends = tile_counts.op("cumsum")
        tile_starts = tile_ends - tile_counts
        # What is added to a row's number to give its place among the rows of all the tiles.
        shifts = tile_starts * height - groups.starts

        # For each tile its group, and for each place in it the row that goes there, if one does.
        self.group, _ = _Groups(tile_starts, tile_ends).holding(tiles)
        places = g.iota(tiles).along(0, 2) * height + g.iota(height)
        sources = places - shifts.op("gather", self.group).along(0, 2)
        self.is_filled = sources < groups.ends.op("gather", self.group).along(0, 2)
        self.sources = self.is_filled.select(sources, 0)

        # For each row its place, if it is in a group.
        group, self.is_in_one = groups.holding(rows)
        self.places = self.is_in_one.select(g.iota(rows) + shifts.op("gather", group), 0)

    def apply(self, x: Value, function: ByTile) -> Value:
        tiled = self.is_filled.with_axes(2, 0, 1).select(x.op("gather", self.sources), 0)
        y = function(tiled, self.group).with_axes(0, 2, self.sources.count)
        return self.is_in_one.along(0, 2).select(y.op("gather", self.places), 0)


class Grouping:
    """How so many rows, whose groups end at `ends`, are cut into tiles."""

    def __init__(self, g: Context, ends: Value, rows: Dim) -> None:
        groups = _Groups.of(ends, rows)
        # If the row count is a symbol, the graph has both forms, and a call gives one no rows.
        has_many = exceeds(rows, _FEW_ROWS_PER_GROUP * ends.shape[0])
        self._forms: list[_RowByRow | _InTiles] = []
        if has_many != 1:
            few = rows * (1 - has_many)
            if isinstance(few, Size) and g.device.type == "cpu":
                # As a formula it might be expected to be 0, and any kernel would then seem free.
                few = g.bind_size(g.operand(few, torch.int64))
            self._forms.append(_RowByRow(groups, few))
        if has_many != 0:
            self._forms.append(_InTiles(g, groups, rows * has_many))

    def apply(self, x: Value, function: ByTile) -> Value:
        """The rows after the last group give zeros."""
        first, *others = (form.apply(x, function) for form in self._forms)
        return first.op("concat", *others, axis=0).reshape(x.shape[0], first.shape[1])


def exceeds(size: Dim, limit: Dim) -> Dim:
    """1 if it does, and otherwise 0."""
    return Size.min(Size.max(size - limit, 0), 1)


def _tiling(g: Context, counts: Value, rows: Dim) -> tuple[Dim, Dim]:
    """The number of tiles, and their height."""
    if g.device.type != "cpu":
        # Sizes from data would make the host wait, so there are tiles enough for any counts.
        least, most = _GPU_HEIGHTS
        height = Size.min(Size.max(rows // counts.shape[0] // least * least, least), most)
        return Size.min(rows // height + counts.shape[0], rows), height
    heights = (g.iota(_TALLEST // _HEIGHT_STEP) + 1) * _HEIGHT_STEP
    column = heights.along(0, 2)
    tiles = ((counts + (column - 1)) / column).reduce("sum", [1]).reshape(heights.count)
    best = (tiles * (heights + _PACKING_IN_ROWS)).op("argmin", axis=0)
    count = tiles.op("gather", best).max(1).min(rows)
    return g.bind_size(count), g.bind_size(heights.op("gather", best))


def _rows_by_group(g: Context, a: Value, b: Value, ends: Value) -> Value:
    """[rows, k] and [groups, k, n] give [rows, n]."""
    weights = weights_of(g, b)
    if g.tensor_of(b) is not None:
        # Gathered floats are not packed when compiling, so constants too are read as they lie.
        weights = weights._replace(lies_in_rows=True)
    grouping = Grouping(g, ends, a.shape[0])
    return grouping.apply(a, lambda tiles, group: times(tiles, weights.picked(group), a.dtype))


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

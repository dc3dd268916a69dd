"""Views, and the ops that rearrange elements by their positions alone."""

from collections.abc import Sequence
from typing import Any

from ..._native import Size
from .. import circular  # noqa: F401  (it defines two ops that are lowered here)
from ..builder import Dim, Operand, Value, inverse
from .table import Context, lowers, with_axis


def _position(index: Dim | None, size: Dim) -> Dim:
    """A Python index or bound, counted from the front."""
    if index is None:
        return 0
    is_negative = Size.min(Size.max(-index, 0), 1)
    return Size.max(index + size * is_negative, 0)


@lowers("view _unsafe_view alias detach squeeze squeeze.dim squeeze.dims unsqueeze")
def reshape(g: Context, x: Value, *_: Any) -> Value:
    return x.reshape(*g.result.shape)


@lowers("expand")
def expand(g: Context, x: Value, *_: Any) -> Value:
    return x.broadcast(g.result.shape)


@lowers("permute")
def permute(g: Context, x: Value, dims: list[int]) -> Value:
    return x.permute([dim % x.rank for dim in dims])


@lowers("transpose.int t")
def transpose(g: Context, x: Value, first: int = 0, second: int = -1) -> Value:
    perm = list(range(x.rank))
    if perm:
        perm[first], perm[second] = perm[second], perm[first]
    return x.permute(perm)


@lowers("slice.Tensor")
def slice_(g: Context, x: Value, dim: int, start: Dim | None, end: Any, step: Dim) -> Value:
    axis, length = dim % x.rank, g.result.shape[dim]
    if length == 0:
        return x.slice(axis, 0, 0)
    first = _position(start, x.shape[axis])
    if isinstance(step, int):
        return x.slice(axis, first, length, step)
    return x.op("gather", g.iota(length) * step + first, axis=axis)


@lowers("select.int")
def select(g: Context, x: Value, dim: int, index: Dim) -> Value:
    return x.slice(dim % x.rank, _position(index, x.shape[dim]), 1)


@lowers("split_with_sizes")
def split(g: Context, x: Value, sizes: list[Dim], dim: int) -> list[Value]:
    return [x.slice(dim % x.rank, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _diagonal(x: Value, length: Dim, offset: int, *dims: int) -> tuple[list[int], Value, Value]:
    """An order with those two axes last, `x` so with them flattened, and the diagonal's places."""
    first, second = (dim % x.rank for dim in dims)
    rows, columns = x.shape[first], x.shape[second]
    perm = [*(axis for axis in range(x.rank) if axis not in (first, second)), first, second]
    places = x.g.iota(length) * (columns + 1) + (offset if offset >= 0 else columns * -offset)
    return perm, x.permute(perm).with_axes(x.rank - 2, 2, rows * columns), places


@lowers("diagonal")
def diagonal(g: Context, x: Value, *which: int) -> Value:
    _, flat, places = _diagonal(x, g.result.shape[-1], *which)
    return flat.op("gather", places, axis=-1)


@lowers("diagonal_scatter")
def diagonal_scatter(g: Context, x: Value, part: Value, *which: int) -> Value:
    perm, flat, places = _diagonal(x, part.shape[-1], *which)
    flat = flat.op("scatter", places, part.to(x.dtype).matching((*flat.shape[:-1], 1)), axis=-1)
    return flat.reshape(*(x.shape[axis] for axis in perm)).permute(inverse(perm))


@lowers("unfold")
def unfold(g: Context, x: Value, dim: int, size: int, step: int) -> Value:
    x, axis = with_axis(x, dim)
    if size == 0:
        return g.operand(0, x.dtype)
    return x.op("window", axis=axis, len=size, stride=step)


@lowers("flip")
def flip(g: Context, x: Value, dims: list[int]) -> Value:
    for dim in dims:
        x, axis = with_axis(x, dim)
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("repeat")
def repeat(g: Context, x: Value, repeats: list[Dim]) -> Value:
    sizes = x.at_least(len(repeats)).shape
    spaced = x.reshape(*(part for size in sizes for part in (1, size)))
    tiled = spaced.broadcast([part for pair in zip(repeats, sizes, strict=True) for part in pair])
    return tiled.reshape(*g.result.shape)


@lowers("cat")
def cat(g: Context, parts: list[Value], dim: int) -> Value:
    dtype, shape = g.result
    axis = dim % len(shape)
    # An empty vector may stand among tensors of any rank.
    fitted = [
        part.to(dtype).reshape(*shape[:axis], part.shape[axis], *shape[axis + 1 :])
        for part in parts
        if part.shape != (0,)
    ]
    return g.add("concat", *fitted, axis=axis) if fitted else g.operand(0, dtype)


def _pairs(amounts: Sequence[Dim], rank: int) -> list[tuple[Dim, Dim]]:
    """PyTorch gives the last axis first."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    return [*[(0, 0)] * (rank - len(pairs)), *reversed(pairs)]


@lowers("constant_pad_nd")
def constant_pad(g: Context, x: Value, amounts: list[Dim], fill: Operand) -> Value:
    return x.pad(_pairs(amounts, x.rank), fill)


def _copying_pads(pads: str, adjoints: str, mode: str) -> None:
    @lowers(pads)
    def pad(g: Context, x: Value, amounts: list[Dim]) -> Value:
        return x.op("pad", pads=_pairs(amounts, x.rank), mode=mode)

    @lowers(adjoints)
    def unpad(g: Context, dy: Value, *settings: Any) -> Value:
        return dy.op("unpad", pads=_pairs(settings[-1], dy.rank), mode=mode)


for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    _pads = [f"{_name}_pad{rank}d" for rank in (1, 2, 3)]
    _copying_pads(" ".join(_pads), " ".join(f"{pad}_backward" for pad in _pads), _mode)
_copying_pads("opweld::circular_pad", "opweld::circular_unpad", "circular")


@lowers("slice_scatter")
def slice_scatter(
    g: Context, x: Value, part: Value, dim: int, start: Dim | None, end: Any, step: Dim
) -> Value:
    axis, part = dim % x.rank, part.to(x.dtype)
    size, length = x.shape[axis], part.shape[axis]
    if length == 0:
        return x
    first = _position(start, size)
    # An input may be updated where it lies, and a scatter then touches nothing else.
    if x.is_input or step != 1:
        return x.op("scatter", g.iota(length) * step + first, part, axis=axis)
    first = Size.min(first, size)
    before, after = x.slice(axis, 0, first), x.slice(axis, first + length, size - first - length)
    return cat(g, [piece for piece in (before, part, after) if piece.shape[axis] != 0], axis)


@lowers("select_scatter")
def select_scatter(g: Context, x: Value, part: Value, dim: int, index: Dim) -> Value:
    axis = dim % x.rank
    return slice_scatter(g, x, part.with_axes(axis, 0, 1), axis, index, None, 1)

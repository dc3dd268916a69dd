"""Resizing, and sampling an image at the points of a grid."""

import torch

from .. import interpolation  # noqa: F401  (it defines the op that is lowered here)
from ..builder import Dim, Value
from .table import Context, lowers

BILINEAR = 0
_ZEROS, _BORDER, _REFLECTION = range(3)


@lowers("opweld::resize")
def resize(g: Context, x: Value, indices: Value, weights: Value, axis: int) -> Value:
    return x.op("resize", indices, weights, axis=axis)


def _reflected(place: Value, low: float, span: Value) -> Value:
    """Mirrored at both ends of the range that starts at `low`, until it lies within that."""
    distance = abs(place - low)
    within = distance - (distance / (2 * span)).op("floor") * (2 * span)
    return (span > 0).select(within.min(2 * span - within) + low, 0)


def _coordinate(normalised: Value, size: Dim, padding: int, align_corners: bool) -> Value:
    """From -1 to 1, as a place along an axis of `size` entries."""
    length = normalised.g.operand(size, normalised.dtype)
    span = length - 1 if align_corners else length
    low = 0 if align_corners else -0.5
    place = (normalised + 1) * (span / 2) + low
    if padding == _REFLECTION:
        place = _reflected(place, low, span)
    if padding == _ZEROS:
        return place
    return place.eq(place).select(place.max(0).min(length - 1), 0)


def _taps(place: Value, size: Dim, steps: Value) -> tuple[Value, Value, Value]:
    """The two entries around each place, whether each lies within the axis, and its weight."""
    below = place.op("floor")
    fraction = place - below
    entries = below + steps.to(place.dtype)
    is_inside = (entries >= 0) & (entries < size)
    return entries.to(torch.int64), is_inside, steps.eq(1).select(fraction, 1 - fraction)


@lowers("grid_sampler_2d")
def grid_sample(
    g: Context, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    """Each point is a weighted sum of four pixels, which are rows once the channels are last."""
    assert mode == BILINEAR, "the other modes are decomposed"
    images, channels, height, width = x.shape
    if x.count == 0:
        return g.operand(0, x.dtype)
    points = grid.shape[:3]
    across, down = (grid.wide().slice(3, axis, 1).reshape(*points) for axis in (0, 1))
    across = _coordinate(across, width, padding, align_corners)
    down = _coordinate(down, height, padding, align_corners)
    columns, has_column, column_weights = _taps(across, width, g.iota(2).along(1, 5))
    rows, has_row, row_weights = _taps(down, height, g.iota(2).along(0, 5))

    offsets = (g.iota(images).along(2, 5) * height + rows) * width + columns
    indices = (has_row & has_column).select(offsets, -1).reshape(4, *points)
    weights = (row_weights * column_weights).reshape(4, *points)
    pixels = x.permute([0, 2, 3, 1]).reshape(images * height * width, channels)
    return pixels.op("resize", indices, weights, axis=0).permute([0, 3, 1, 2])

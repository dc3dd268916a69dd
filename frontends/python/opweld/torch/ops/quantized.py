"""The products that ATen has for quantised operands."""

from functools import cache
from typing import Any, NamedTuple

import torch

from ..builder import UnsupportedError, Value, product
from .creation import convert
from .products import in_streams, times
from .table import Context, lowers
from .weights import Weights, group_for, packed, turned, weights_of

# `_scaled_mm_v2`'s recipes with one scale for a tensor, and one for each row.
_PLAIN_RECIPES = ([0], [1])
# The int4 code that stands for a group's zero.
_MIDDLE = 8


@lowers("_int_mm")
def integer_product(g: Context, a: Value, b: Value) -> Value:
    if not g.swaps_last_axes(b) or g.tensor_of(b) is not None:
        return a.to(torch.int32).op("matmul", b.to(torch.int32))

    def multiply(rows: Value) -> Value:
        # A left operand is packed along its rows, which is how these weights lie.
        return rows.to(torch.int32).op("matmul", turned(a).to(torch.int32))

    if a.shape[0] == 1:
        return turned(in_streams(Weights(turned(b), lies_in_rows=True), multiply))
    return turned(multiply(turned(b)))


def _in_float32(g: Context, a: Value, codes: Value) -> Value:
    return times(a, weights_of(g, codes.to(torch.float32)), torch.float32)


@lowers("_weight_int8pack_mm")
def int8_product(g: Context, x: Value, codes: Value, scales: Value) -> Value:
    return _in_float32(g, x, turned(codes)) * scales


@lowers("_scaled_mm")
def scaled_product(
    g: Context,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None,
    scale_result: Value | None,
    *_: Any,
) -> Value:
    for scale, shape in ((scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1]))):
        is_plain = scale.count == 1 or scale.shape in (shape, (product(shape),))
        if scale.dtype != torch.float32 or not is_plain:
            raise UnsupportedError("with scales for blocks")
    result = _in_float32(g, a, b) * scale_a.reshape(scale_a.count, 1)
    result *= scale_b.reshape(1, scale_b.count)
    if bias is not None:
        result += bias
    if scale_result is not None and g.result.dtype.itemsize == 1:
        if g.device.type != "cpu":
            raise UnsupportedError("with a scale for its result, on a GPU")
        result /= scale_result
    return convert(g, result)


@lowers("_scaled_mm_v2")
def scaled_product_by_recipe(g: Context, a: Value, b: Value, *args: Any) -> Value:
    scales_a, recipe_a, _, scales_b, recipe_b, _, bias = args[:7]
    if recipe_a not in _PLAIN_RECIPES or recipe_b not in _PLAIN_RECIPES:
        raise UnsupportedError("with scales for blocks")
    return scaled_product(g, a, b, scales_a[0], scales_b[0], bias, None)


class _Panels(NamedTuple):
    """Output channels in PyTorch's int4 packing, whose bytes are [number, k, width / 2]."""

    first: int
    number: int
    width: int
    # Whether byte j has channels j and j + width / 2. Otherwise it has 2j and 2j + 1.
    is_in_halves: bool

    @property
    def channels(self) -> int:
        return self.number * self.width

    def of(self, x: Value, axis: int) -> Value:
        """Its part of an axis of channels, as the axes [number, nibble, byte]."""
        x = x.slice(axis, self.first, self.channels)
        if self.is_in_halves:
            return x.with_axes(axis, 1, self.number, 2, self.width // 2)
        x = x.with_axes(axis, 1, self.number, self.width // 2, 2)
        return x.permute([*range(axis + 1), axis + 2, axis + 1, *range(axis + 3, x.rank)])

    def in_order(self, y: Value) -> Value:
        """From [rows, number, nibble, byte] to [rows, channels]."""
        y = y if self.is_in_halves else y.permute([0, 1, 3, 2])
        return y.with_axes(1, 3, self.channels)


@cache
def _whole_panel() -> tuple[int, bool]:
    """The width and order of a panel depend on the CPU's vectors, so PyTorch is asked."""
    codes = torch.zeros((128, 2), dtype=torch.int32, device="cpu")
    codes[0, 1] = 1
    codes[1, 0] = 2
    stored = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1).flatten().tolist()
    return 2 * stored.index(1), stored[0] == 0


def _panels(channels: int) -> list[_Panels]:
    """The whole panels, and then a narrower one."""
    width, is_in_halves = _whole_panel()
    count, rest = divmod(channels, width)
    both = _Panels(0, count, width, is_in_halves), _Panels(count * width, 1, rest, False)
    return [panels for panels in both if panels.channels]


@lowers("_weight_int4pack_mm_for_cpu")
def int4_product(g: Context, x: Value, stored: Value, group: int, parameters: Value) -> Value:
    """A weight is `(code - 8) * scale + zero`. `parameters` has both, as [groups, channels, 2]."""
    channels = stored.shape[0]
    if not isinstance(channels, int):
        raise UnsupportedError("with weights of a symbolic size")
    if channels == 0:
        return g.operand(0, x.dtype)
    constants = g.tensor_of(stored), g.tensor_of(parameters)
    if constants[0] is not None and constants[1] is not None and group_for(group, 2):
        weights = _repacked(g, constants[0], constants[1])
        return times(x, Weights(weights, lies_in_rows=False), torch.float32)
    parts = [
        _times_panels(g, x.wide(), stored, group, parameters, panels)
        for panels in _panels(channels)
    ]
    return g.add("concat", *parts, axis=1)


def _repacked(g: Context, stored: torch.Tensor, parameters: torch.Tensor) -> Value:
    depth = 2 * stored.shape[1]
    rows = []
    for panels in _panels(len(stored)):
        pairs = stored[panels.first :][: panels.channels]
        pairs = pairs.reshape(panels.number, depth, panels.width // 2).mT
        codes = torch.stack([pairs & 15, pairs >> 4], 1 if panels.is_in_halves else 2)
        rows.append(codes.reshape(-1, depth))
    scale, zero = parameters.float().permute(2, 1, 0)
    return packed(g, torch.cat(rows), scale, zero - _MIDDLE * scale, torch.float32)


def _times_panels(
    g: Context, x: Value, stored: Value, group: int, parameters: Value, panels: _Panels
) -> Value:
    """The tensors of weights in here have the axes [number, groups, entries, nibble, byte]."""
    groups = parameters.shape[0]
    pairs = stored.slice(0, panels.first, panels.channels)
    pairs = pairs.reshape(panels.number, groups, group, 1, panels.width // 2)
    nibbles = [nibble.to(torch.float32) - _MIDDLE for nibble in (pairs & 15, pairs / 16)]
    both = panels.of(parameters, 1).permute([1, 0, 4, 2, 3]).wide()
    scale = both.slice(2, 0, 1)
    zero = both.slice(2, 1, 1)

    if x.shape[0] == 1:
        # Each group is summed first, so that a weight costs one multiplication.
        entries = x.reshape(groups, group, 1, 1)
        sums = g.add("concat", *((own * entries).reduce("sum", [2]) for own in nibbles), axis=3)
        y = (sums * scale + zero * entries.reduce("sum", [1])).reduce("sum", [1])
    else:
        weights = g.add("concat", *nibbles, axis=3) * scale + zero
        weights = weights.permute([1, 2, 0, 3, 4]).reshape(x.shape[1], panels.channels)
        y = x.op("matmul", weights)
    return panels.in_order(y.reshape(x.shape[0], panels.number, 2, panels.width // 2))

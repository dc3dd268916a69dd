"""Finds the quantised weights behind a product's right operand, and keeps them as codes.

PyTorch has no op that dequantises. Libraries spell it `(codes.to(dtype) - zero) * scale`, between
views. Constant weights in that form are put in one of the IR's formats, which the compiler packs.
Weights that are inputs are read as they lie, and decoded inside the product's kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from ..builder import DTYPES, Value
from .table import Context

# The groups that the IR's integer formats have, longest first.
_GROUPS = (128, 64, 32)
_BYTES = (torch.int8, torch.uint8)
_FP8_FORMATS = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}
_HALVES = (torch.float16, torch.bfloat16)
# Each holds any byte or FP8 code exactly, and the difference of two bytes.
_EXACT = (*_HALVES, torch.float32, torch.int16, torch.int32, torch.int64)


class _Coded(NamedTuple):
    """`(codes - zero) * scale`, rounded to `dtype`."""

    # [.., n, groups, entries]
    codes: Value
    # Both broadcast against the codes, and are the same for all the entries of a group.
    zero: Value | None
    scale: Value | None
    dtype: torch.dtype


class Weights(NamedTuple):
    """A product's right operand, or a batch of them."""

    # With a row for each column of the operand, as `nn.Linear` has it: [.., n, k].
    rows: Value
    # Whether the kernel will find those rows in memory one after the other.
    lies_in_rows: bool
    # What is still to multiply each column of the product: [.., n, 1].
    scale: Value | None = None
    # What the rows are decoded from, where the compiler is free to store them.
    coded: _Coded | None = None

    def part(self, select: Callable[[Value], Value]) -> "Weights":
        """What `select` takes along the first axis. It takes codes, so only those are decoded."""

        def of_parameter(x: Value | None) -> Value | None:
            return x if x is None or x.shape[0] == 1 else select(x)

        scale = of_parameter(self.scale)
        if self.coded is None:
            return Weights(select(self.rows), self.lies_in_rows, scale)
        codes, zero, factor, dtype = self.coded
        coded = _Coded(select(codes), of_parameter(zero), of_parameter(factor), dtype)
        return Weights(_decoded(coded), self.lies_in_rows, scale)

    def picked(self, group: Value) -> "Weights":
        """The matrices of the batch that `group` names."""
        return self.part(lambda x: x.op("gather", group))


def turned(x: Value) -> Value:
    """With its last two axes swapped."""
    if 1 in x.shape[-2:]:
        return x.with_axes(x.rank - 2, 2, x.shape[-1], x.shape[-2])
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def weights_of(g: Context, operand: Value) -> Weights:
    coded = _coded(g, operand)
    if coded is None:
        return Weights(turned(operand), _is_turned(g, operand))
    codes = g.tensor_of(coded.codes)
    parameters = [g.tensor_of(own) for own in (coded.zero, coded.scale) if own is not None]
    if codes is None or codes.numel() == 0 or any(own is None for own in parameters):
        return _as_it_lies(coded, in_rows=not _is_turned(g, _merged(coded.codes)))
    if codes.dtype in _FP8_FORMATS:
        return _constant_floats(g, coded, codes)
    return _constant_integers(g, coded, codes)


def _as_it_lies(coded: _Coded, *, in_rows: bool = True) -> Weights:
    return Weights(_decoded(coded), in_rows, coded=coded)


def group_for(entries: int, count: int) -> int | None:
    """The longest of the IR's groups that fits `count` groups of so many entries."""
    return next((group for group in _GROUPS if count == 1 or entries % group == 0), None)


def packed(
    g: Context, codes: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None, to: torch.dtype
) -> Value:
    """`codes * scale + bias` in the narrowest integer format.

    `codes` is [.., n, k], and starts at 0 if there is a bias. The others are [.., n, groups], for
    groups that `group_for` serves.
    """
    depth, count = codes.shape[-1], scale.shape[-1]
    group = group_for(depth // count, count)
    assert group is not None, "the caller has asked"
    repeats = -(-depth // (count * group))
    parameters = [x.repeat_interleave(repeats, -1) for x in (scale, bias) if x is not None]

    least, most = map(int, codes.aminmax())
    if bias is None:
        name = "int4" if least >= -8 and most < 8 else "int8"
    else:
        name = "affine4" if most < 16 else "affine8"
    if name != "int8":
        per_word = 4 if name == "affine8" else 8
        codes = functional.pad(codes.view(torch.uint8), (0, -depth % per_word))
        if per_word == 8:
            codes = (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)
        codes = codes.contiguous().view(torch.uint32)
    parts = [g.constant(part) for part in (codes, *parameters)]
    return g.add("dequantize", *parts, format=name, group=group, len=depth, to=DTYPES[to])


def _constant_integers(g: Context, coded: _Coded, codes: torch.Tensor) -> Weights:
    *outer, count, entries = codes.shape
    if group_for(entries, count) is None:
        return _as_it_lies(coded._replace(codes=_unfolded(g, codes)))

    def by_group(parameter: Value | None, default: float) -> torch.Tensor:
        tensor = None if parameter is None else g.tensor_of(parameter)
        if tensor is None:
            return torch.full((*outer, count), default, dtype=torch.float32, device="cpu")
        return tensor.float().expand(*outer, count, 1).squeeze(-1)

    scale = by_group(coded.scale, 1)
    zero = by_group(coded.zero, 0)
    codes = codes.flatten(-2)
    bias = None
    if codes.dtype == torch.uint8 or zero.any():
        least = codes.min()
        codes = (codes - least).view(torch.uint8)
        bias = (least - zero) * scale
    return Weights(packed(g, codes, scale, bias, coded.dtype), lies_in_rows=False)


def _constant_floats(g: Context, coded: _Coded, codes: torch.Tensor) -> Weights:
    if coded.scale is None:
        return Weights(_unfolded(g, codes.flatten(-2)), lies_in_rows=False)
    # A scale can wait for the sum if it serves the whole of it, and nothing is rounded before.
    if codes.shape[-2] == 1 and coded.dtype == torch.float32:
        return Weights(_unfolded(g, codes.flatten(-2)), False, _merged(coded.scale).wide())
    return _as_it_lies(coded._replace(codes=_unfolded(g, codes)))


def _unfolded(g: Context, codes: torch.Tensor) -> Value:
    """The codes as f32. The compiler would fold a cast, but leaves a `dequantize` to the call."""
    if codes.dtype in _FP8_FORMATS:
        one = g.operand(1, torch.float32)
        return g.constant(codes).op("dequantize", one, format=_FP8_FORMATS[codes.dtype])
    rows = codes.flatten(-2)
    ones = torch.ones((*rows.shape[:-1], 1), dtype=torch.float32, device="cpu")
    zeros = torch.zeros_like(ones) if codes.dtype == torch.uint8 else None
    return packed(g, rows, ones, zeros, torch.float32).reshape(*codes.shape)


def _decoded(coded: _Coded) -> Value:
    values = coded.codes.to(torch.float32)
    if coded.zero is not None:
        values -= coded.zero
    if coded.scale is not None:
        values = (values * coded.scale).to(coded.dtype)
    return _merged(values)


def _merged(x: Value) -> Value:
    """With its last two axes as one."""
    return x.with_axes(x.rank - 2, 2, x.shape[-2] * x.shape[-1])


def _is_turned(g: Context, x: Value) -> bool:
    """Whether it is read from an input whose last axis is another than its own."""
    while x.stored is None:
        op, args = g.origin_of(x)
        if op == "reshape" and g.origin_of(args[0]).op == "reshape":
            # Two reshapes that undo each other.
            args = g.origin_of(args[0]).args
        if op not in ("cast", "reshape") or args[0].shape != x.shape:
            return False
        x = args[0]
    return x.stored[1][-1] != x.rank - 1


def _coded(g: Context, operand: Value) -> _Coded | None:
    """`operand` is [.., k, n]."""
    x = operand
    dtypes = set()
    is_turned = False
    is_grouped = False
    while True:
        dtypes.add(x.dtype)
        op, args = g.origin_of(x)
        if op == "cast" and args[0].dtype in (*_HALVES, torch.float32):
            pass
        elif op == "transpose" and not is_grouped and g.swaps_last_axes(x):
            is_turned = not is_turned
        elif (
            op == "reshape" and is_turned and not is_grouped and args[0].shape[:-2] == x.shape[:-1]
        ):
            is_grouped = True
        else:
            break
        x = args[0]

    roundings = dtypes - {torch.float32}
    found = _linear(g, x)
    if found is None or len(roundings) > 1 or not roundings <= set(_HALVES):
        return None

    def in_groups(part: Value) -> Value:
        part = part.at_least(x.rank)
        if is_grouped:
            return part
        part = part if is_turned else turned(part)
        return part.with_axes(x.rank - 1, 0, 1)

    codes, *parameters = (None if part is None else in_groups(part) for part in found)
    if codes is None or any(part is not None and part.shape[-1] != 1 for part in parameters):
        return None
    zero, scale = parameters
    # Without a scale the values are exact in any float.
    is_rounded = bool(roundings) and scale is not None
    return _Coded(codes, zero, scale, roundings.pop() if is_rounded else torch.float32)


def _linear(g: Context, x: Value) -> tuple[Value, Value | None, Value | None] | None:
    """The codes, zero point and scale of `(codes - zero) * scale`. Either step may be missing."""
    op, args = g.origin_of(x)
    choices: list[tuple[Value, Value | None]] = [(x, None)]
    if op == "mul":
        choices = [(args[0], args[1]), (args[1], args[0])]
    for levels, scale in choices:
        codes = _uncast(g, levels)
        zero = None
        if g.origin_of(codes).op == "sub" and codes.dtype in _EXACT:
            codes, zero = (_uncast(g, arg) for arg in g.origin_of(codes).args)
            if codes.dtype not in _BYTES or zero.dtype != codes.dtype:
                continue
        if codes.shape == x.shape and codes.dtype in (*_BYTES, *_FP8_FORMATS):
            return codes, zero, scale
    return None


def _uncast(g: Context, x: Value) -> Value:
    while x.dtype in _EXACT and g.origin_of(x).op == "cast":
        source = g.origin_of(x).args[0]
        if source.dtype.is_floating_point and not x.dtype.is_floating_point:
            break
        x = source
    return x

"""Ops that make tensors: constants, ranges, copies and random numbers."""

import math
from functools import cache
from typing import Any

import torch

from ..._native import Size
from ..builder import Operand, Value, product, wide
from ..dropped_attention import gain
from .table import Context, Scalar, lowers


@cache
def _e4m3_saturates() -> bool:
    """What is too large for E4M3 becomes NaN in PyTorch 2.11, and the greatest value in 2.16."""
    infinity = torch.tensor(math.inf, dtype=torch.float32, device="cpu")
    return math.isfinite(infinity.to(torch.float8_e4m3fn).item())


@lowers("clone lift_fresh_copy _to_copy prims::convert_element_type")
def convert(g: Context, x: Operand, *_: Any) -> Value:
    dtype = g.result.dtype
    # PyTorch takes a float to a narrow integer through i64, so that it wraps.
    if (
        isinstance(x, Value)
        and x.dtype.is_floating_point
        and dtype in (torch.uint8, torch.int8, torch.int16)
    ):
        x = x.to(torch.int64)
    if dtype == torch.float8_e4m3fn and _e4m3_saturates():
        limit = torch.finfo(dtype).max
        x = g.operand(x, torch.float32).min(limit).max(-limit)
    return g.operand(x, dtype)


@lowers("copy")
def copy(g: Context, _: Value, source: Value, non_blocking: bool) -> Value:
    return convert(g, source)


@lowers("scalar_tensor")
def scalar(g: Context, value: Operand, *_: Any) -> Value:
    # An integer that the dtype cannot hold is an error here, where arithmetic would wrap it.
    if isinstance(value, Size) and value in g.numbers:
        return g.scalar_input(Scalar(g.numbers[value], g.result.dtype))
    return convert(g, value)


@lowers("full full_like fill.Scalar fill.Tensor")
def full(g: Context, _: Any, value: Operand, *options: Any) -> Value:
    return scalar(g, value)


@lowers("empty.memory_format empty_strided empty_permuted new_empty_strided")
def empty(g: Context, *_: Any) -> Value:
    return g.operand(0, g.result.dtype)


@lowers("arange.start_step")
def arange(g: Context, start: Operand, end: Operand, step: Operand, *_: Any) -> Value:
    dtype, shape = g.result
    positions = g.iota(shape[0]).to(torch.float64 if dtype.is_floating_point else torch.int64)
    positions = positions if step == 1 else positions * step
    return positions if start == 0 else positions + start


@lowers("prims::iota")
def iota(g: Context, length: Operand, start: Operand, step: Operand, *_: Any) -> Value:
    return arange(g, start, length, step)


def _uniform(g: Context, dtype: torch.dtype) -> Value:
    """Numbers from 0 up to 1, with as many random bits as `dtype` holds, in the result's shape."""
    bits, shape = 1 - round(math.log2(torch.finfo(dtype).eps)), g.result.shape
    whole = g.random_bits(product(shape)) / (1 << 64 - bits)
    whole = whole.to(torch.int32 if bits < 32 else torch.int64)
    return (whole.to(wide(dtype)) * math.ldexp(1, -bits)).reshape(*shape)


@lowers("rand rand_like")
def rand(g: Context, *_: Any) -> Value:
    return _uniform(g, g.result.dtype)


@lowers("uniform")
def uniform(g: Context, _: Value, low: float, high: float, generator: None) -> Value:
    return rand(g) * (high - low) + low


@lowers("randn randn_like")
def randn(g: Context, *_: Any) -> Value:
    dtype = wide(g.result.dtype)
    radius = ((1 - _uniform(g, dtype)).op("log") * -2).op("sqrt")
    return radius * (_uniform(g, dtype) * math.tau).op("cos")


@lowers("normal_functional")
def normal(g: Context, _: Value, mean: float, deviation: float, generator: None) -> Value:
    return randn(g) * deviation + mean


@lowers("randint.low")
def randint(g: Context, low: Operand, high: Operand, *_: Any) -> Value:
    bits, shape = g.random_bits(product(g.result.shape)), g.result.shape
    first = g.operand(low, torch.int64)
    count = (g.operand(high, torch.int64) - first).to(torch.uint64)
    return ((bits - bits / count * count).to(torch.int64) + first).reshape(*shape)


@lowers("randint")
def randint_from_zero(g: Context, high: Operand, *_: Any) -> Value:
    return randint(g, 0, high)


@lowers("bernoulli.p bernoulli.Tensor")
def bernoulli(g: Context, _: Value, p: Operand, generator: None) -> Value:
    return _uniform(g, torch.float32) < p


@lowers("native_dropout")
def dropout(g: Context, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, g.operand(True, torch.bool)
    kept = _uniform(g, torch.float32) >= p
    return x.wide() * kept.to(wide(x.dtype)) * gain(p), kept

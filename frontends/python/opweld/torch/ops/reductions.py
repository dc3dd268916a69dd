"""Reductions, scans and softmax."""

from collections.abc import Sequence
from typing import Any

import torch

from ..builder import Operand, Value, product
from .table import Context, lowers, with_axis

Dims = Sequence[int] | int | None


def _axes(x: Value, dims: Dims) -> list[int]:
    """No dims mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [dim % x.rank for dim in listed] if x.rank else []


def _terms(g: Context, x: Value) -> Value:
    """PyTorch casts to the result's dtype first."""
    x = x.to(g.result.dtype)
    return x.to(torch.int64) if x.dtype == torch.bool else x.wide()


def _reduction(kind: str, whole: str, by_dims: str) -> None:
    @lowers(by_dims)
    def over(g: Context, x: Value, dims: Dims, *_: Any) -> Value:
        terms = x if kind in ("min", "max") else _terms(g, x)
        return terms.reduce(kind, _axes(x, dims))

    @lowers(whole)
    def over_all(g: Context, x: Value, *_: Any) -> Value:
        return over(g, x, None)


_reduction("sum", "sum", "sum.dim_IntList")
_reduction("mean", "mean", "mean.dim")
_reduction("prod", "prod", "prod.dim_int")
_reduction("max", "max", "amax")
_reduction("min", "min", "amin")


@lowers("any any.dim any.dims")
def any_(g: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return x.to(torch.bool).reduce("max", [] if dims == [] else _axes(x, dims))


def _extremes(kind: str) -> None:
    @lowers(f"arg{kind}")
    def position(g: Context, x: Value, dim: int | None, keepdim: bool) -> Value:
        x, axis = with_axis(x.reshape(x.count), 0) if dim is None else with_axis(x, dim)
        return x.op(f"arg{kind}", axis=axis, keep=True)

    @lowers(f"{kind}.dim")
    def both(g: Context, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
        return x.reduce(kind, _axes(x, dim)), position(g, x, dim, keepdim)


_extremes("max")
_extremes("min")


@lowers("var_mean.correction")
def var_mean(
    g: Context, x: Value, dims: Dims, correction: Operand | None, keepdim: bool = False
) -> tuple[Value, Value]:
    x, axes = x.wide(), _axes(x, dims)
    mean = x.reduce("mean", axes)
    count = g.operand(product(x.shape[axis] for axis in axes), x.dtype)
    freedom = (count - (1 if correction is None else correction)).max(0)
    deviations = x - mean
    return (deviations * deviations).reduce("sum", axes) / freedom, mean


@lowers("var.correction var.dim prims::var")
def var(g: Context, *args: Any) -> Value:
    return var_mean(g, *args[:3])[0]


@lowers("cumsum")
def cumsum(g: Context, x: Value, dim: int, dtype: Any) -> Value:
    x, axis = with_axis(_terms(g, x), dim)
    return x.op("cumsum", axis=axis)


@lowers("histc")
def histogram(g: Context, x: Value, bins: int, low: float, high: float) -> Value:
    """As eager, it takes the data's own range if the bounds are equal, and widens an empty one."""
    x = x.reshape(x.count)
    x = x.wide() if x.dtype.is_floating_point else x.to(torch.float64)
    first = g.operand(low, x.dtype)
    last = g.operand(high, x.dtype)
    if low == high:
        first = x.reduce("min", [0])
        last = x.reduce("max", [0])
        margin = first.eq(last).to(x.dtype)
        first -= margin
        last += margin
    position = ((x - first) * bins / (last - first)).to(torch.int64).min(bins - 1)
    # The entries outside the range go to a last bin, which is dropped.
    position = ((x >= first) & (x <= last)).select(position, bins)
    counts = g.operand(0, torch.int64).broadcast([bins + 1])
    counts = counts.op("scatter", position, g.operand(1, torch.int64), update="add")
    return counts.slice(0, 0, bins)


@lowers("_softmax")
def softmax(g: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    x, axis = with_axis(x.to(g.result.dtype), dim)
    return x.op("softmax", axis=axis)

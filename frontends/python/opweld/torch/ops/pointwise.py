"""Ops that work element by element, with PyTorch's promotion."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..._native import Size
from ..builder import Operand, Value, wide
from . import division
from .table import LOWERINGS, Context, lowers


def promoted(g: Context, x: Operand) -> Value:
    """An operand in the dtype that the op computes in. A lone number is not rounded on its way."""
    dtype = g.result.dtype
    if isinstance(x, Value) and x.rank > 0:
        x = x.to(dtype)
    return g.operand(x, torch.int32 if dtype == torch.bool else wide(dtype))


def _pointwise(names: str, formula: Callable[..., Value]) -> None:
    """Registers a formula of all of an op's arguments, each promoted."""

    @lowers(names)
    def lowering(g: Context, *args: Operand) -> Value:
        return formula(*(promoted(g, arg) for arg in args))


def _primitive(op: str) -> Callable[..., Value]:
    return lambda *args: args[0].g.elementwise(op, *args)


def _rounding(formula: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: formula(x) if x.dtype.is_floating_point else x


for _op in "abs neg sqrt exp log log1p sin cos tanh erf erfc relu sigmoid silu".split():  # noqa: SIM905
    _pointwise(_op, _primitive(_op))
for _op in ("floor", "ceil", "round"):
    _pointwise(_op, _rounding(_primitive(_op)))
for _op in "expm1 sinh cosh tan asin acos atan atan2 asinh acosh atanh".split():  # noqa: SIM905
    _pointwise(_op, _primitive(_op))
_pointwise("floor_divide", division.floor_divide)
_pointwise("trunc", _rounding(division.trunc))
_pointwise("log2", lambda x: x.to(torch.float64).op("log") / math.log(2))
_pointwise("log10", lambda x: x.to(torch.float64).op("log") / math.log(10))
_pointwise("exp2", lambda x: x.g.elementwise("pow", x.g.operand(2, x.dtype), x))
_pointwise("fmax", lambda a, b: (b.ne(b) | (a > b)).select(a, b))
_pointwise("fmin", lambda a, b: (b.ne(b) | (a < b)).select(a, b))
_pointwise("reciprocal", lambda x: 1 / x)
_pointwise("rsqrt", lambda x: 1 / x.op("sqrt"))
_pointwise("sign", lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
_pointwise("mul.Tensor mul.Scalar", _primitive("mul"))
_pointwise("div.Tensor div.Scalar true_divide.Tensor", _primitive("div"))
_pointwise("maximum", _primitive("max"))
_pointwise("minimum", _primitive("min"))
_pointwise("fmod.Tensor fmod.Scalar", division.fmod)
_pointwise("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", division.remainder)
_pointwise("leaky_relu", lambda x, slope: (x > 0).select(x, x * slope))
_pointwise(
    "elu",
    lambda x, alpha, scale, inner: (x > 0).select(
        x * scale, (x * inner).op("expm1") * (alpha * scale)
    ),
)
_pointwise(
    "softplus",
    lambda x, beta, limit: (x * beta > limit).select(x, (x * beta).op("softplus") / beta),
)


def multiply_add(g: Context, a: Operand, b: Operand, c: Operand) -> Value:
    return promoted(g, a) * promoted(g, b) + promoted(g, c)


# Inductor defines it, and takes over a second to import.
LOWERINGS["prims.fma.default"] = multiply_add


def scaled(g: Context, x: Operand, factor: Operand) -> Value:
    return promoted(g, x) if factor == 1 else promoted(g, x) * factor


@lowers("add.Tensor add.Scalar")
def add(g: Context, a: Operand, b: Operand, alpha: Operand) -> Value:
    return promoted(g, a) + scaled(g, b, alpha)


@lowers("sub.Tensor sub.Scalar")
def sub(g: Context, a: Operand, b: Operand, alpha: Operand) -> Value:
    return promoted(g, a) - scaled(g, b, alpha)


@lowers("div.Tensor_mode div.Scalar_mode")
def rounded_quotient(g: Context, a: Operand, b: Operand, mode: str | None) -> Value:
    x, y = promoted(g, a), promoted(g, b)
    if mode == "floor":
        return division.floor_divide(x, y)
    if mode is None or not x.dtype.is_floating_point:
        return x / y
    # By a tensor, PyTorch's quotient of half floats is itself one.
    return division.trunc(x / y if y.count == 1 else (x / y).to(g.result.dtype))


@lowers("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(g: Context, base: Operand, exponent: Operand) -> Value:
    x = promoted(g, base)
    if not x.dtype.is_floating_point:
        return _integer_power(g, x, exponent)
    match exponent:
        case 0.5:
            return x.op("sqrt")
        case -0.5:
            return 1 / x.op("sqrt")
        case -1:
            return 1 / x
        case -2:
            return 1 / (x * x)
    return g.elementwise("pow", x, promoted(g, exponent))


def _integer_power(g: Context, x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, int):
        # The dtype may be too narrow for the exponent. The low bits of a wider power are the same.
        wider = x.to(torch.int64)
        return g.elementwise("pow", wider, g.operand(exponent, torch.int64))
    return g.elementwise("pow", x, promoted(g, exponent))


@lowers("gelu")
def gelu(g: Context, x: Value, approximate: str) -> Value:
    return x.op("gelu_tanh" if approximate == "tanh" else "gelu")


@lowers("clamp clamp.Tensor hardtanh")
def clamp(g: Context, x: Value, low: Operand | None, high: Operand | None) -> Value:
    def bound(limit: Operand) -> Value:
        if x.dtype.is_floating_point or isinstance(limit, Value):
            return promoted(g, limit)
        # A number beyond the dtype's range must not wrap into it.
        limits = torch.iinfo(x.dtype)
        if not isinstance(limit, Size):
            limit = min(max(limit, limits.min), limits.max)
        elif limits.bits < 64:
            limit = g.operand(limit, torch.int64).max(limits.min).min(limits.max)
        return promoted(g, limit)

    x = promoted(g, x)
    x = x if low is None else x.max(bound(low))
    return x if high is None else x.min(bound(high))


@lowers("where.self")
def where(g: Context, condition: Value, a: Operand, b: Operand) -> Value:
    return condition.to(torch.bool).select(*(g.operand(x, g.result.dtype) for x in (a, b)))


@lowers("isnan")
def isnan(g: Context, x: Value) -> Value:
    return x.ne(x)


@lowers("isinf")
def isinf(g: Context, x: Value) -> Value:
    return abs(x.wide()).eq(math.inf) if x.dtype.is_floating_point else g.operand(0, torch.bool)


def _stand_in(x: Operand) -> Any:
    if isinstance(x, Size):
        return 0
    if not isinstance(x, Value):
        return x
    if x.is_number:
        return 0.0 if x.dtype.is_floating_point else False
    return torch.empty([1] * min(x.rank, 1), dtype=x.dtype, device="meta")


def _comparison(op: str) -> None:
    @lowers(f"{op}.Tensor {op}.Scalar")
    def lowering(g: Context, a: Operand, b: Operand) -> Value:
        dtype = torch.result_type(_stand_in(a), _stand_in(b))
        return g.elementwise(op, *(g.operand(x, dtype).wide() for x in (a, b)))


def _bitwise(names: str, op: str) -> None:
    """A logical op is the bitwise one of its result's dtype, which is bool."""

    @lowers(names)
    def lowering(g: Context, *args: Operand) -> Value:
        return g.elementwise(op, *(g.operand(x, g.result.dtype) for x in args))


for _op in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_op)
for _op in ("and", "or", "xor"):
    _bitwise(f"bitwise_{_op}.Tensor bitwise_{_op}.Scalar logical_{_op}", _op)
_bitwise("bitwise_not logical_not", "not")


def _shift_factor(g: Context, count: Operand) -> tuple[Value, Value]:
    """Whether a shift by `count` keeps any bit, and two to that power if it does."""
    dtype = g.result.dtype
    count = g.operand(count, dtype)
    is_within = (count >= 0) & (count < torch.iinfo(dtype).bits)
    return is_within, g.elementwise("pow", g.operand(2, dtype), is_within.select(count, 0))


@lowers("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar")
@lowers("bitwise_left_shift.Scalar_Tensor __lshift__.Tensor __lshift__.Scalar")
def shift_left(g: Context, x: Operand, count: Operand) -> Value:
    is_within, factor = _shift_factor(g, count)
    return g.operand(x, g.result.dtype) * is_within.select(factor, 0)


@lowers("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar")
@lowers("bitwise_right_shift.Scalar_Tensor __rshift__.Tensor __rshift__.Scalar")
def shift_right(g: Context, x: Operand, count: Operand) -> Value:
    is_within, factor = _shift_factor(g, count)
    x = g.operand(x, g.result.dtype)
    if not x.dtype.is_signed:
        return is_within.select(x / factor, 0)
    # A negative number is shifted as its complement, whose quotient rounds the right way.
    sign = -(x < 0).to(x.dtype)
    return is_within.select((x ^ sign) / factor, 0) ^ sign

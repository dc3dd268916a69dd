"""Functions of f32 and f64 that the IR lacks, in forms that neither overflow nor cancel."""

import math

import torch

from ..builder import Value


def is_negative(x: Value) -> Value:
    """True for -0 too, whose reciprocal tells it from +0."""
    return x + 1 / x < 0


def with_sign(magnitude: Value, x: Value) -> Value:
    return is_negative(x).select(-magnitude, magnitude)


def trunc(x: Value) -> Value:
    return (x < 0).select(x.op("ceil"), x.op("floor"))


def expm1(x: Value) -> Value:
    return (x * 0.5).op("tanh") * (x.op("exp") + 1)


def cosh(x: Value) -> Value:
    root = (abs(x) * 0.5).op("exp")
    return 0.5 * root * root + 0.5 / root / root


def sinh(x: Value) -> Value:
    return x.op("tanh") * cosh(x)


def _is_huge(x: Value) -> Value:
    """Whether 1 is lost beside its square, which may overflow."""
    return x > 2.0**28


def asinh(x: Value) -> Value:
    a = abs(x)
    near = (a + a * a / (1 + (1 + a * a).op("sqrt"))).op("log1p")
    return with_sign(_is_huge(a).select(a.op("log") + math.log(2), near), x)


def acosh(x: Value) -> Value:
    above = x - 1
    near = (above + above.op("sqrt") * (x + 1).op("sqrt")).op("log1p")
    return _is_huge(x).select(x.op("log") + math.log(2), near)


def atanh(x: Value) -> Value:
    a = abs(x)
    return with_sign(0.5 * (2 * a / (1 - a)).op("log1p"), x)


def atan2(y: Value, x: Value) -> Value:
    a, b = abs(y), abs(x)
    low, high = a.min(b), a.max(b)
    slope = high.eq(0).select(0, low.eq(high).select(1, low / high))
    # Turning by an eighth leaves a slope below tan(pi / 8), where the series is short.
    is_turned = slope > math.tan(math.pi / 8)
    t = is_turned.select((slope - 1) / (slope + 1), slope)
    terms, square = (20 if x.dtype == torch.float64 else 9), t * t
    series = x.g.operand(0, x.dtype)
    for n in range(terms, 0, -1):
        series = (1 / (2 * n + 1) - series) * square
    angle = t - t * series
    angle = is_turned.select(angle + math.pi / 4, angle)
    angle = (a > b).select(math.pi / 2 - angle, angle)
    return with_sign(is_negative(x).select(math.pi - angle, angle), y)


def atan(x: Value) -> Value:
    return atan2(x, x.g.operand(1, x.dtype))


def _other_side(x: Value) -> Value:
    return ((1 - x) * (1 + x)).op("sqrt")


def asin(x: Value) -> Value:
    return atan2(x, _other_side(x))


def acos(x: Value) -> Value:
    return atan2(_other_side(x), x)


def fmod(a: Value, b: Value) -> Value:
    """What is left after a quotient rounded toward zero. It is exact, and takes integers too."""
    return a.g.elementwise("rem", a, b)


def _wraps(rest: Value, b: Value) -> Value:
    return rest.ne(0) & (rest < 0).ne(b < 0)


def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    return _wraps(rest, b).select(rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    quotient = (a - rest) / b - _wraps(rest, b).to(a.dtype)
    if not a.dtype.is_floating_point:
        return quotient
    below = quotient.op("floor")
    whole = (quotient - below > 0.5).select(below + 1, below)
    return b.eq(0).select(a / b, quotient.eq(0).select(with_sign(abs(quotient), a / b), whole))

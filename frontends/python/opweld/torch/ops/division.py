"""Rounded quotients and their remainders, with PyTorch's signs."""

from ..builder import Value


def is_negative(x: Value) -> Value:
    """True for -0 too, whose reciprocal tells it from +0."""
    return x + 1 / x < 0


def with_sign(magnitude: Value, x: Value) -> Value:
    return is_negative(x).select(-magnitude, magnitude)


def trunc(x: Value) -> Value:
    return (x < 0).select(x.op("ceil"), x.op("floor"))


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

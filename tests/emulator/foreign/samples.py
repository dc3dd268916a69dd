"""Operands that reach the corners of a type, and a comparison that minds them."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np

COUNT = 4096


def is_float(dtype):
    return np.dtype(dtype).kind not in "iub"


def unsigned(values):
    return values.view(f"u{values.itemsize}")


def rounded(value, dtype, to_integer=round):
    """Rounds a fraction once."""
    info = ml_dtypes.finfo(dtype)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    quantum = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size, sign = abs(to_integer(value / quantum)) * quantum, -1 if value < 0 else 1
    overflow = np.inf if to_integer(sign * 0.75) else float(info.max)
    return sign * (float(size) if size <= float(info.max) else overflow)


def corners(dtype):
    if not is_float(dtype):
        bits = 8 * np.dtype(dtype).itemsize
        values = [0, 1, 2, 7, -1, -2, -7, bits - 1, bits, 1 << bits - 1, (1 << bits - 1) - 1]
        return np.array([value % (1 << 64) for value in values], np.uint64).astype(dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 0.5, 1, 2.5, info.smallest_subnormal, info.max, np.inf]
    return np.array([*map(float, sizes), *(-float(size) for size in sizes), np.nan]).astype(dtype)


def spread(random, dtype):
    """Half are any bits at all, and half are near enough to each other to interact."""
    wild = np.frombuffer(random.bytes(COUNT * np.dtype(dtype).itemsize), dtype)
    tame = (random.normal(size=COUNT) * 20).astype(dtype if is_float(dtype) else np.int64)
    values = np.where(random.random(COUNT) < 0.5, wild, tame.astype(dtype))
    return np.where(values != values, np.array(np.nan).astype(dtype), values)


def operands(random, dtypes):
    """A column for each type, starting with every combination of their corners."""
    columns = [spread(random, dtype) for dtype in dtypes]
    combinations = list(itertools.product(*map(corners, dtypes)))
    for column, values in zip(columns, zip(*combinations, strict=True), strict=True):
        column[: len(values)] = values
    return columns


def assert_same(found, expected, inputs):
    """Bit for bit, except that any NaN will do for another."""
    expected = np.asarray(expected).astype(found.dtype)
    same = (unsigned(found) == unsigned(expected)) | ((found != found) & (expected != expected))
    wrong = [([x[at] for x in inputs], found[at], expected[at]) for at in np.flatnonzero(~same)[:4]]
    assert not wrong, "(operands, found, expected)"

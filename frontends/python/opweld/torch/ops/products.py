"""Matrix products."""

from collections.abc import Callable
from functools import partial

import torch

from ..builder import Operand, Value, wide
from .pointwise import scaled
from .table import Context, lowers
from .weights import Weights, turned, weights_of

# Up to so many rows, reading the weights again for each is quicker than packing them.
FEW_ROWS = 2


# A core reads memory at full speed only from several places at once. On 8192 by 8192 int8
# weights, four places took half as long as one.
_STREAMS = 4
# Fewer weights are not worth the longer code.
_LEAST_STREAMED = 1 << 20


def in_streams(weights: Weights, multiply: Callable[[Value], Value]) -> Value:
    """`multiply(weights.rows)`, from bands of rows that the compiler makes one kernel of."""
    count, length = weights.rows.shape
    if not isinstance(count, int) or not isinstance(length, int):
        return multiply(weights.rows)
    if count * length < _LEAST_STREAMED:
        return multiply(weights.rows)
    height = -(-count // _STREAMS)
    bands = []
    for first in range(0, count, height):
        # Only bands of one height share a kernel, so the last starts early.
        start = min(first, count - height)
        band = weights.part(partial(Value.slice, axis=0, start=start, length=height))
        bands.append(multiply(band.rows).slice(0, first - start, height - (first - start)))
    return bands[0].op("concat", *bands[1:], axis=0)


def times(a: Value, weights: Weights, dtype: torch.dtype) -> Value:
    """The product of `a` with the weights, both cast to `dtype`."""
    # PyTorch may know sizes to be equal that are spelled differently.
    a = a.reshape(*weights.rows.shape[:-2], a.shape[-2], weights.rows.shape[-1])
    count = a.shape[-2]
    is_coded_matrix = a.rank == 2 and weights.coded is not None
    # A few rows use each weight too seldom to pay for packing it, so it is read as it lies.
    is_by_row = weights.lies_in_rows and (count == 1 or (is_coded_matrix and count == FEW_ROWS))
    # Codes are decoded to f32. Narrowing them again pays only where many rows share that work.
    stays_wide = (count == 1 or is_by_row) and weights.rows.dtype == wide(dtype)
    a = a.to(wide(dtype) if stays_wide else dtype)

    def by_row(rows: Value) -> Value:
        rows = rows.to(a.dtype)
        if count == 1:
            return rows.op("matmul", turned(a))
        return a.op("matmul", rows.with_axes(2, 0, 1)).with_axes(2, 1)

    if not is_by_row:
        y = a.op("matmul", turned(weights.rows).to(a.dtype))
    elif is_coded_matrix and count == 1:
        y = turned(in_streams(weights, by_row))
    else:
        y = turned(by_row(weights.rows))
    return (y if weights.scale is None else y * turned(weights.scale)).to(dtype)


@lowers("mm bmm")
def matmul(g: Context, a: Value, b: Value) -> Value:
    return times(a, weights_of(g, b), a.dtype)


def before_bias(g: Context, a: Value, b: Value) -> Value:
    """Half floats are rounded once, after the bias, unless that would forgo tensor cores."""
    dtype = wide(a.dtype) if g.device.type == "cpu" else a.dtype
    return times(a, weights_of(g, b), dtype).wide()


@lowers("addmm baddbmm")
def addmm(g: Context, bias: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    result = before_bias(g, a, b)
    result = result if alpha == 1 else result * alpha
    return result if beta == 0 else result + scaled(g, bias, beta)

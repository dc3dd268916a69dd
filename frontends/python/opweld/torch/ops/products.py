"""Matrix products."""

import torch

from ..builder import Operand, Value, wide
from .pointwise import scaled
from .table import Context, lowers
from .weights import Weights, turned, weights_of


def times(a: Value, weights: Weights, dtype: torch.dtype) -> Value:
    """The product of `a` with the weights, both cast to `dtype`."""
    rows, lies_in_rows, scale, _ = weights
    rows = rows.reshape(*a.shape[:-2], rows.shape[-2], a.shape[-1])
    is_one_row = a.shape[-2] == 1
    # Codes are decoded to f32. Narrowing them again pays only where several rows share that work.
    inner = wide(dtype) if is_one_row and rows.dtype == wide(dtype) else dtype
    a = a.to(inner)
    # One row uses each weight once, so the weights are best read as they lie, and not packed.
    if is_one_row and lies_in_rows:
        y = turned(rows.to(inner).op("matmul", turned(a)))
    else:
        y = a.op("matmul", turned(rows).to(inner))
    return (y if scale is None else y * turned(scale)).to(dtype)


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

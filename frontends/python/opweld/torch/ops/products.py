"""Matrix products."""

from typing import Any

import torch

from ..builder import Operand, UnsupportedError, Value, wide
from .pointwise import scaled
from .table import Context, lowers


def _product(a: Value, b: Value, dtype: torch.dtype) -> Value:
    # One row uses each weight once, so the weights are best read as they lie, and not packed.
    if a.shape[:-1] == (1,) and b.stored is not None:
        column = a.to(dtype).reshape(b.shape[0], 1)
        return b.permute([1, 0]).to(dtype).op("matmul", column).reshape(1, b.shape[1])
    b = b.reshape(*a.shape[:-2], a.shape[-1], b.shape[-1])
    return a.to(dtype).op("matmul", b.to(dtype))


@lowers("mm bmm")
def matmul(g: Context, a: Value, b: Value) -> Value:
    return _product(a, b, a.dtype)


@lowers("addmm baddbmm")
def addmm(g: Context, bias: Value, a: Value, b: Value, beta: Operand, alpha: Operand) -> Value:
    # Half floats are rounded once, after the bias is added, unless that would forgo tensor cores.
    result = _product(a, b, wide(a.dtype) if g.device.type == "cpu" else a.dtype).wide()
    result = result if alpha == 1 else result * alpha
    return result if beta == 0 else result + scaled(g, bias, beta)


@lowers("_scaled_mm")
def scaled_mm(
    g: Context,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None,
    scale_result: Value | None,
    *_: Any,
) -> Value:
    is_plain = all(
        scale.count == 1 or scale.shape == shape
        for scale, shape in ((scale_a, (a.shape[0], 1)), (scale_b, (1, b.shape[1])))
    )
    if not is_plain or scale_result is not None or g.result.dtype.itemsize == 1:
        raise UnsupportedError("with scales for blocks, or an FP8 result")
    result = _product(a, b, torch.float32) * scale_a * scale_b
    return result if bias is None else result + bias

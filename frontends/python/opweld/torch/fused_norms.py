"""Norms that are fused with what follows them: a quantisation, or a linear layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._native import Error, Graph
from . import formulas
from .builder import DTYPES, Value, wide
from .formulas import as_rows, check_choice, with_leading_axes
from .ops import Context
from .ops.groups import exceeds
from .ops.products import FEW_ROWS, before_bias
from .ops.weights import turned

_FORMATS = ("mxfp8", "mxfp8_e5m2", "fp8", "fp8_e5m2")

_NORM = "Tensor x, Tensor? gain, Tensor? shift, str op, float eps"


def _norm(g: Context, x: Value, gain: Value | None, shift: Value | None, *settings: Any) -> Value:
    op, eps = settings
    return x.op(op, *(own for own in (gain, shift) if own is not None), axis=1, eps=eps)


def _norm_arguments(norm: nn.RMSNorm | nn.LayerNorm, x: Tensor) -> tuple[Any, ...]:
    """Those of `_NORM`."""
    if not x.is_floating_point() or x.dtype.itemsize not in (2, 4):
        raise Error(f"expected float32, bfloat16 or float16, but found {x.dtype}; cast the input")
    rows = as_rows(x, norm.normalized_shape[0], "an input")
    if isinstance(norm, nn.LayerNorm):
        return rows, norm.weight, norm.bias, "layer_norm", norm.eps
    eps = torch.finfo(wide(x.dtype)).eps if norm.eps is None else norm.eps
    return rows, norm.weight, None, "rms_norm", eps


def _quantized_norm(g: Context, *args: Any) -> list[Value]:
    *operands, format = args
    y = _norm(g, *operands)
    if format.startswith("mx"):
        return [y.op("quantize", format=format, part=part) for part in ("codes", "scales")]
    scale = y.op("quantize", format=format, part="tensor_scale")
    return [y.op("quantize", scale, format=format, part="codes"), 1 / scale]


def _dequantize(
    g: Context, codes: Value, scales: Value, format: str, dtype: torch.dtype
) -> list[Value]:
    if format.startswith("mx"):
        return [codes.op("dequantize", scales, format=format, to=DTYPES[dtype])]
    return [(codes.to(torch.float32) * scales).to(dtype)]


_QUANTIZED_NORM = formulas.define("quantized_norm", f"{_NORM}, str format", _quantized_norm)
_NORM_GRADIENT = formulas.define_gradient("norm", _NORM, formulas.gradients_of(_norm))
_DEQUANTIZE = formulas.define(
    "dequantize", "Tensor codes, Tensor scales, str format, ScalarType dtype", _dequantize, 2
)


class _Proxy(torch.autograd.Function):
    """Has the gradient of a norm, but computes none of its values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Any, shift: Any, op: str, eps: float) -> Tensor:
        formulas.remember(ctx, (x, gain, shift, op, eps))
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return formulas.pull_back(_NORM_GRADIENT, ctx, dy)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: Tensor, codes: Tensor, scales: Tensor, format: str) -> Tensor:
        rows = as_rows(codes, codes.shape[-1], "codes")
        if scales.dim() > 0:
            scales = as_rows(scales, scales.shape[-1], "scales")
        values: Tensor = _DEQUANTIZE(rows, scales, format, proxy.dtype)[0]
        return with_leading_axes(values, codes)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return dy, None, None, None


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantised tensor. It unpacks as `codes, scales`."""

    codes: Tensor
    # For MXFP8, the exponent byte of each block of 32 along the last axis. For FP8, the float32
    # scalar that multiplies the codes.
    scales: Tensor
    format: str
    # Codes are too narrow to carry a gradient. This has the shape and dtype of the unquantised
    # tensor and takes its gradient, but holds one zero in place of its values.
    proxy: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.codes, self.scales))

    def dequantize(self) -> Tensor:
        """The values, in the dtype that they had. Gradients pass straight through the rounding."""
        return _StraightThrough.apply(self.proxy, self.codes, self.scales, self.format)


class _Quantizing(nn.Module):
    """It goes before one of `torch.nn`'s norms among a class's bases."""

    def __init__(self, width: int, *args: Any, format: str = "mxfp8", **options: Any) -> None:
        super().__init__([width], *args, **options)
        check_choice("format", format, _FORMATS)
        self.format = format

    def forward(self, x: Tensor) -> Quantized:
        args = _norm_arguments(self, x)
        with torch.no_grad():
            codes, scales = _QUANTIZED_NORM(*args, self.format)
        if scales.dim() > 0:
            scales = with_leading_axes(scales, x)
        proxy = _Proxy.apply(*args).view(x.shape)
        return Quantized(codes.view(x.shape), scales, self.format, proxy)


class QuantizedRMSNorm(_Quantizing, nn.RMSNorm):
    """`torch.nn.RMSNorm` over the last axis, which gives its result in MXFP8 or FP8."""


class QuantizedLayerNorm(_Quantizing, nn.LayerNorm):
    """`torch.nn.LayerNorm` over the last axis, which gives its result in MXFP8 or FP8."""


def _linear(g: Context, x: Value, weight: Value, bias: Value | None) -> Value:
    y = before_bias(g, x, turned(weight).to(x.dtype))
    return (y if bias is None else y + bias).to(x.dtype)


def _norm_linear(g: Context, *args: Any) -> Value:
    *norm, weight, bias, precision = args
    if precision is not None:
        g.graph.precision(precision)
    return _linear(g, _norm(g, *norm), weight, bias)


def _norm_linear_for_any_rows(g: Context, *args: Any) -> Value:
    """The same, with a second form for a few rows. A call gives one of the two forms no rows."""
    x, *norm, weight, bias, precision = args
    rows = x.shape[0]
    is_plain = precision in (None, "fp32") and g.device.type == "cpu" and weight.is_input
    if isinstance(rows, int) or not is_plain:
        return _norm_linear(g, *args)
    many = rows * exceeds(rows, FEW_ROWS)
    by_product = _norm_linear(g, x.slice(0, 0, many), *norm, weight, bias, precision)
    columns = _norm(g, x.slice(0, 0, rows - many), *norm).with_axes(2, 0, 1)
    sums = weight.to(x.dtype).wide().op("matmul", columns.wide()).with_axes(2, 1)
    by_row = (sums if bias is None else sums + bias).to(x.dtype)
    return by_product.op("concat", by_row, axis=0).reshape(rows, weight.shape[0])


_NORM_LINEAR = formulas.define_differentiable(
    "norm_linear",
    f"{_NORM}, Tensor weight, Tensor? bias, str? precision",
    _norm_linear_for_any_rows,
    formulas.gradients_of(_norm_linear),
)


class _NormLinear(nn.Module):
    _kind: type[nn.RMSNorm | nn.LayerNorm]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        eps: float = 1e-5,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        # An unknown policy is refused now, and not at the first call.
        Graph("").precision(precision)
        self.precision = precision
        self.norm = self._kind(in_features, eps, device=device, dtype=dtype)
        self.linear = nn.Linear(in_features, out_features, bias, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        linear = self.linear
        norm = _norm_arguments(self.norm, x)
        y: Tensor = _NORM_LINEAR(*norm, linear.weight, linear.bias, self.precision)[0]
        return with_leading_axes(y, x)

    def extra_repr(self) -> str:
        return f"precision={self.precision}"


class RMSNormLinear(_NormLinear):
    """`linear(norm(x))`, whose products round their operands as `precision` says."""

    _kind = nn.RMSNorm


class LayerNormLinear(_NormLinear):
    """`linear(norm(x))`, whose products round their operands as `precision` says."""

    _kind = nn.LayerNorm

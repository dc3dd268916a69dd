"""What the graphs that quantise must compute, by ml_dtypes, torchao and MLX."""

from collections.abc import Callable
from math import inf, nan
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked

from recipe import golden

Tensors = tuple[Tensor, ...]

E4M3, E5M2, E2M1 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2
CEIL, FLOOR = ScaleCalculationMode.RCEIL, ScaleCalculationMode.FLOOR
NUMPY_DTYPES = {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    with np.errstate(all="ignore"):
        codes = x.float().numpy().astype(NUMPY_DTYPES[dtype])
    return torch.tensor(codes.view(np.uint8)).view(dtype)


def widened(codes: Tensor) -> Tensor:
    numbers = codes.view(torch.uint8).numpy().view(NUMPY_DTYPES[codes.dtype])
    return torch.tensor(numbers.astype(np.float32))


def every_code(dtype: torch.dtype) -> Tensor:
    return torch.arange(256).to(torch.uint8).view(dtype)


def near_ties(noise: Tensor) -> Tensor:
    """Each number with four bits of mantissa in and around both ranges, and its neighbours."""
    exponents, mantissas = torch.arange(127 - 19, 127 + 18)[:, None], torch.arange(16)
    bits = ((exponents << 23) | (mantissas << 19)).reshape(-1, 1) + torch.tensor([-1, 0, 1])
    numbers = torch.cat([bits.flatten().int().view(torch.float32), torch.tensor([0, inf, nan])])
    return torch.cat([numbers, -numbers]).reshape(noise.shape)


@golden(
    {"n": 3558},
    exact=True,
    packages="ml_dtypes",
    x=near_ties,
    a=lambda _: every_code(E4M3),
    b=lambda _: every_code(E5M2),
)
def fp8_casts(x: Tensor, a: Tensor, b: Tensor) -> Tensors:
    return narrowed(x, E4M3), narrowed(x, E5M2), widened(a), widened(b)


def varied(noise: Tensor) -> Tensor:
    """Rows and columns of very different sizes, and a block of zeros."""
    rows, columns = (2.0 ** (torch.arange(size) * 5 % 13 - 6) for size in noise.shape[-2:])
    x = noise * rows[:, None] * columns
    x[..., 1, :32] = 0
    return x


def mx_parts(x: Tensor, dtype: torch.dtype, rule: ScaleCalculationMode) -> Tensors:
    """Codes and scales. Zeros fill a short last block, and are cut off again."""
    width = x.shape[-1]
    scales, codes = to_mx(functional.pad(x.float(), (0, -width % 32)).contiguous(), dtype, 32, rule)
    return codes[..., : (width + 1) // 2 if dtype == E2M1 else width], scales.view(torch.uint8)


def mx_rounded(x: Tensor, dtype: torch.dtype, rule: ScaleCalculationMode) -> Tensor:
    width = x.shape[-1]
    scales, codes = to_mx(functional.pad(x.float(), (0, -width % 32)).contiguous(), dtype, 32, rule)
    return to_dtype(codes, scales, dtype, 32, torch.float32)[..., :width]


@golden({"m": 35, "n": 77}, {"m": 2, "n": 160}, exact=True, packages="torchao", x=varied)
def quantize_mx(x: Tensor) -> Tensors:
    by_rows, by_columns = mx_parts(x, E4M3, CEIL), mx_parts(x.T, E4M3, CEIL)
    return (
        *by_rows,
        *(part.T for part in by_columns),
        *mx_parts(x, E4M3, FLOOR),
        *mx_parts(x, E5M2, CEIL),
        *mx_parts(x, E2M1, FLOOR),
        mx_rounded(x, E2M1, FLOOR),
    )


@golden({"m": 130, "n": 170}, exact=True, packages="torchao", x=varied)
def quantize_swizzled(x: Tensor) -> Tensors:
    return tuple(to_blocked(mx_parts(side, E4M3, CEIL)[1]).flatten() for side in (x, x.T))


def special_blocks(noise: Tensor) -> Tensor:
    x = noise * torch.tensor([0, 1e-41, 1e-38, 1e-36, 1, 1, 1, 1e37, 1, 1, 1])[:, None].double()
    x[4, 3], x[5, 31], x[6, 0], x[7, 9] = nan, inf, -inf, torch.finfo(torch.float32).max
    x[8, 5], x[9, 5], x[10, 5] = 448, 448.00003, 511
    return x


@golden({}, exact=True, packages="ml_dtypes", x=special_blocks)
def quantize_special_blocks(x: Tensor) -> Tensors:
    """By the rules themselves, which torchao 0.18 does not keep at the ends of the range."""
    amax = x.float().abs().amax(-1, keepdim=True)
    wanted = (amax * torch.tensor(1 / 448)).double()
    parts = []
    for exponent in (wanted.log2().ceil(), amax.double().log2().floor() - 8):
        exponent = torch.where(amax.isfinite(), exponent.clamp(min=-127), nan)
        codes = narrowed((x * 2.0**-exponent).clamp(-448, 448), E4M3)
        scales = (exponent + 127).nan_to_num(255).to(torch.uint8)
        parts += [codes, scales, (widened(codes) * 2.0**exponent).float()]
    return tuple(parts)


def fp8_parts(x: Tensor, dtype: torch.dtype) -> Tensors:
    scale = tensor_to_scale(x.float(), dtype)
    return to_fp8_saturated(x.float() * scale, dtype), scale


def nvfp4(x: Tensor) -> NVFP4Tensor:
    x = x.float().contiguous()
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=x.abs().amax() / 2688)


@golden({"m": 9, "n": 48}, exact=True, packages="torchao", x=varied)
def quantize_tensor_scaled(x: Tensor) -> Tensors:
    tensor_scale = x.float().abs().amax() / 2688
    scales, codes = nvfp4_quantize(x.float(), 16, tensor_scale)
    values = nvfp4(x).dequantize(torch.float32)
    return *fp8_parts(x, E4M3), *fp8_parts(x, E5M2), codes, scales, tensor_scale, values


def to_mlx(x: Tensor) -> Any:
    return mx.array(x.float().numpy() if x.is_floating_point() else x.int().numpy())


def lopsided(noise: Tensor) -> Tensor:
    x = varied(noise)
    x[2], x[3], x[4] = x[2].abs() + 1, -x[3].abs(), 0.5
    return x


@golden({"m": 6, "n": 256}, exact=True, packages="mlx", x=lopsided)
def quantize_affine(x: Tensor) -> Tensors:
    parts = (mx.quantize(to_mlx(x), group, bits) for group, bits in [(64, 4), (32, 8), (128, 4)])
    return tuple(torch.tensor(np.array(part)) for own in parts for part in own)


@golden(
    {"b": 3, "m": 1, "i": 5},
    {"b": 2, "m": 9, "i": 3},
    {"b": 2, "m": 0, "i": 3},
    weights=("w",),
    packages="mlx torchao",
    lhs=lambda indices: indices % 2,
    rhs=lambda indices: indices % 4,
)
def gathered_quantized_matmul(x: Tensor, w: Tensor, lhs: Tensor, rhs: Tensor) -> Tensors:
    parts = mx.quantize(to_mlx(w), 32, 4)
    affine = mx.gather_qmm(
        to_mlx(x), *parts, lhs_indices=to_mlx(lhs), rhs_indices=to_mlx(rhs), group_size=32, bits=4
    )
    weights = nvfp4(w.flatten(0, 1)).dequantize(torch.float32).view_as(w).double()
    return torch.tensor(np.array(affine)), x[lhs] @ weights[rhs].mT


def tf32_rounded(x: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp(mantissa.sign() * (mantissa.abs() * 2048 + 0.5).floor() / 2048, exponent)


def fp8_rounded(x: Tensor) -> Tensor:
    codes, scale = fp8_parts(x, E4M3)
    return widened(codes).double() / scale


def products_by_policy(a: Tensor, b: Tensor) -> Tensors:
    roundings: list[Callable[[Tensor], Tensor]] = [
        lambda x: x,
        tf32_rounded,
        lambda x: x.bfloat16(),
        fp8_rounded,
        lambda x: mx_rounded(x, E4M3, CEIL),
        lambda x: mx_rounded(x, E4M3, FLOOR),
        lambda x: mx_rounded(x, E5M2, CEIL),
    ]
    return tuple(own(a).double() @ own(b.T).double().T for own in roundings)


@golden(
    {"m": 13, "k": 77, "n": 21}, {"m": 2, "k": 1100, "n": 3}, tolerance=3e-6, packages="torchao"
)
def matmul_policies(a: Tensor, b: Tensor) -> Tensors:
    return products_by_policy(a, b)


@golden({"m": 13}, {"m": 1}, {"m": 3}, weights=("b",), tolerance=3e-6, packages="torchao")
def linear_policies(a: Tensor, b: Tensor) -> Tensors:
    return products_by_policy(a, b)


@golden({"m": 40, "k": 45, "n": 37}, tolerance=3e-6, packages="torchao", wrt="a b")
def grad_matmul_mxfp8(a: Tensor, b: Tensor) -> Tensor:
    def product(a: Tensor, b: Tensor) -> Tensor:
        return mx_rounded(a, E4M3, CEIL).double() @ mx_rounded(b.T, E4M3, CEIL).double().T

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(_: object, a: Tensor, b: Tensor) -> Tensor:
            return product(a, b)

        @staticmethod
        def backward(_: object, dy: Tensor) -> Tensors:
            return product(dy, b.detach().T), product(a.detach().T, dy)

    return Product.apply(a, b)

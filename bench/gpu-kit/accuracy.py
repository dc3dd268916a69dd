"""Holds opweld's results to be about as near to those in float64 as eager PyTorch's are."""

from collections.abc import Sequence

import torch
from torch import Tensor


def relative_error(found: Tensor, exact: Tensor) -> float:
    if found.shape != exact.shape:
        raise AssertionError(f"expected the shape {exact.shape}, but found {found.shape}")
    exact = exact.detach().double()
    return float((found.detach().double() - exact).norm() / exact.norm().clamp(min=1e-30))


def require_accuracy(
    ours: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor]
) -> None:
    for number, (own, usual, expected) in enumerate(zip(ours, eager, exact, strict=True)):
        rounding = torch.finfo(own.dtype).eps / 2 if own.is_floating_point() else 0
        bound = max(1e-5, rounding, 2 * relative_error(usual, expected))
        error = relative_error(own, expected)
        if not error <= bound:
            raise AssertionError(f"result {number} has an error of {error:.1e}, above {bound:.1e}")


def widened(x: Tensor) -> Tensor:
    """A copy, in float64 if it is of floats."""
    wide = x.detach().to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
    return wide.requires_grad_(x.requires_grad)

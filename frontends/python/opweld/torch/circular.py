"""A circular pad, and its adjoint, as ops that PyTorch traces whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.nn import functional

_LIBRARY = torch.library.Library("opweld", "FRAGMENT")
_LIBRARY.define("circular_pad(Tensor x, SymInt[] amounts) -> Tensor")
_LIBRARY.define("circular_unpad(Tensor x, SymInt[] amounts) -> Tensor")


def _pad(x: torch.Tensor, amounts: Sequence[int]) -> torch.Tensor:
    return functional.pad(x, amounts, "circular").contiguous()


def _unpad(x: torch.Tensor, amounts: Sequence[int]) -> torch.Tensor:
    for number, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = x.dim() - 1 - number
        size = x.shape[axis] - before - after
        sources = (torch.arange(x.shape[axis], device=x.device) - before) % size
        x = x.new_zeros(*x.shape[:axis], size, *x.shape[axis + 1 :]).index_add(axis, sources, x)
    return x


def _register(name: str, adjoint: str, implementation: Any) -> None:
    def remember(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
        ctx.amounts = inputs[1]

    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        return getattr(torch.ops.opweld, adjoint)(dy, ctx.amounts), None

    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opweld::{name}", implementation, lib=_LIBRARY)
    torch.library.register_autograd(
        f"opweld::{name}", backward, setup_context=remember, lib=_LIBRARY
    )


_register("circular_pad", "circular_unpad", _pad)
_register("circular_unpad", "circular_pad", _unpad)


def pad(
    x: torch.Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> torch.Tensor | None:
    """As `functional.pad`, where that is circular and crops nothing."""
    if mode != "circular" or x.numel() == 0 or any(amount < 0 for amount in pad):
        return None
    # PyTorch's own result is not used, but it checks the arguments and shows the layout.
    like = functional.pad(x, pad, mode, value)
    padded: torch.Tensor = torch.ops.opweld.circular_pad(x, pad)
    return padded.contiguous(memory_format=suggest_memory_format(like))

"""A module's call, as PyTorch's autograd sees it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._callee import Callee


def remember_outputs(ctx: Any, outputs: Sequence[torch.Tensor]) -> None:
    ctx.outputs = [(y.shape, y.dtype, y.device) for y in outputs]
    ctx.set_materialize_grads(False)


def input_gradients(
    ctx: Any,
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    gradients: Sequence[torch.Tensor | None],
    call: Callable[[Callee, Sequence[Any]], Sequence[torch.Tensor]],
) -> list[torch.Tensor | None]:
    """The backward pass is a `call` of another graph, so it can be differentiated in turn."""
    seeds = []
    for gradient, (shape, dtype, device) in zip(gradients, ctx.outputs, strict=True):
        if gradient is not None:
            seeds.append(gradient)
        elif dtype.is_floating_point:
            # Only its type is looked at.
            seeds.append(torch.empty(shape, dtype=dtype, device=device))

    used = [gradient is not None for gradient in gradients]
    results = call(ctx.callee.gradient(wanted, used), [*inputs, *seeds])
    found = iter(results[-sum(wanted) :])
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _call(callee: Callee, inputs: Sequence[Any]) -> Any:
    if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return Call.apply(callee, *inputs)
    return callee.engine.run(tuple(inputs))


class Call(torch.autograd.Function):
    @staticmethod
    def forward(callee: Callee, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return callee.engine.run(inputs)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], outputs: tuple[torch.Tensor, ...]) -> None:
        ctx.callee, *inputs = args
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
        # Autograd would not notice that an array has changed by the time of the backward pass.
        ctx.arrays = [None if isinstance(x, torch.Tensor) else copy.copy(x) for x in inputs]
        remember_outputs(ctx, outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _, *wanted = ctx.needs_input_grad
        saved = zip(ctx.saved_tensors, ctx.arrays, strict=True)
        inputs = [array if tensor is None else tensor for tensor, array in saved]
        return None, *input_gradients(ctx, inputs, wanted, gradients, _call)

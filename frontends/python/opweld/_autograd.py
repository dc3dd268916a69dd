"""A module's call, as PyTorch's autograd sees it."""

import copy
from typing import Any

import torch

from ._module import Module


class Call(torch.autograd.Function):
    """Its backward pass is a call of another module, so that can be differentiated in turn."""

    @staticmethod
    def forward(module: Module, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return module._engine.run(inputs)

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], outputs: tuple[torch.Tensor, ...]) -> None:
        ctx.module, *inputs = args
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
        # Autograd would not notice that an array has changed by the time of the backward pass.
        ctx.arrays = [None if isinstance(x, torch.Tensor) else copy.copy(x) for x in inputs]
        ctx.outputs = [(y.shape, y.dtype, y.device) for y in outputs]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        module: Module = ctx.module
        _, *needs = ctx.needs_input_grad
        wrt = tuple(name for name, need in zip(module.inputs, needs, strict=True) if need)
        given = zip(module.outputs, gradients, strict=True)
        used = tuple(name for name, gradient in given if gradient is not None)

        saved = zip(ctx.saved_tensors, ctx.arrays, strict=True)
        inputs = [array if tensor is None else tensor for tensor, array in saved]
        for gradient, (shape, dtype, device) in zip(gradients, ctx.outputs, strict=True):
            if gradient is not None:
                inputs.append(gradient)
            elif dtype.is_floating_point:
                # Only its type is looked at.
                inputs.append(torch.empty(shape, dtype=dtype, device=device))

        results = module._gradient(wrt, used)(*inputs)
        found = iter(results[-len(wrt) :] if isinstance(results, tuple) else [results])
        return None, *(next(found) if need else None for need in needs)

"""Norms that need no `torch.compile`. One graph serves every rank, row count and mode."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from .._native import Size
from .builder import Builder, Shape, Type, Value, wide
from .runner import Runner, Settings, serves

# Up to so many elements on a CPU, PyTorch's own op is done before Python has reached ours.
# Its LayerNorm is one kernel each way, and its RMSNorm several.
_SMALL_LAYER_NORM = 1 << 18
_SMALL_RMS_NORM = 1 << 14


class _Form(NamedTuple):
    """All that a norm's code depends on."""

    op: str
    shape: tuple[int, ...]
    eps: float
    # Of the input and each parameter.
    dtypes: tuple[torch.dtype, ...]
    device: torch.device


@cache
def _compiled(form: _Form, *, backward: bool) -> Runner:
    g = Builder(form.op)
    shape: Shape = (Size("..."), *form.shape)
    shapes: list[Shape] = [shape, form.shape, form.shape]
    args = [g.input(f"x{i}", Type(dtype, shapes[i])) for i, dtype in enumerate(form.dtypes)]

    def norm(*args: Value) -> Value:
        return g.add(form.op, *args, axis=1, eps=form.eps)

    if backward:
        outputs = g.gradients(norm, args, g.input("dy", Type(form.dtypes[0], shape)))
    else:
        outputs = [norm(*args)]
    return Runner(g.finish(outputs), form.device, Settings())


def _eager(form: _Form, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    function: Callable[..., torch.Tensor] = getattr(torch.nn.functional, form.op)
    return function(x, form.shape, *parameters, eps=form.eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, *args: torch.Tensor) -> torch.Tensor:
        ctx.form = form
        ctx.save_for_backward(*args)
        return _compiled(form, backward=False)(*args)[0]

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        args = ctx.saved_tensors
        if not torch.is_grad_enabled():
            run = _compiled(ctx.form, backward=True)
            # No gradient depends on a bias, so the graph does not take it.
            tensors = {"dy": dy} | {f"x{i}": arg for i, arg in enumerate(args)}
            return None, *run(*(tensors[name] for name in run.inputs))
        # The gradient will itself be differentiated, so autograd must see how it is made.
        wanted = [arg for arg in args if arg.requires_grad]
        found = iter(torch.autograd.grad(_eager(ctx.form, *args), wanted, dy, create_graph=True))
        return None, *(next(found) if arg.requires_grad else None for arg in args)


@cache
def _autocast_widens(op: str) -> bool:
    """Whether CUDA's autocast runs the op in float32. PyTorch 2.11's leaves `rms_norm` alone."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA"))


def _normalise(
    op: str, shape: tuple[int, ...], eps: float, *tensors: torch.Tensor | None
) -> torch.Tensor | None:
    """`None` for what is left to PyTorch: tracing, transforms, and tensors of other kinds."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    args = [tensor for tensor in tensors if tensor is not None]
    x = args[0]
    is_plain = all(
        type(arg) in (torch.Tensor, torch.nn.Parameter)
        and arg.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
        and arg.device == x.device
        and not arg.is_nested
        and serves(arg)
        for arg in args
    )
    is_transformed = (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )
    lacks_weight = tensors[1] is None and len(args) > 1
    if not is_plain or is_transformed or lacks_weight or x.shape[-len(shape) :] != shape:
        return None
    if x.is_cuda and torch.is_autocast_enabled("cuda") and _autocast_widens(op):
        args[0] = x.to(wide(x.dtype))
    form = _Form(op, shape, float(eps), tuple(arg.dtype for arg in args), x.device)
    if torch.is_grad_enabled() and any(arg.requires_grad for arg in args):
        return _Norm.apply(form, *args)
    return _compiled(form, backward=False)(*args)[0]


def _is_small(x: torch.Tensor, weight: torch.Tensor | None, most: int) -> bool:
    """Not while tracing, where the answer would become a guard on the size."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is torch.Tensor
        and x.is_cpu
        and x.numel() <= most
        and (weight is None or weight.dtype is x.dtype)
    )


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, as one kernel each way."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not torch.is_grad_enabled() and _is_small(x, weight, _SMALL_RMS_NORM):
            return torch.rms_norm(x, self.normalized_shape, weight, self.eps)
        is_float = x.is_floating_point()
        eps = torch.finfo(wide(x.dtype)).eps if self.eps is None and is_float else self.eps
        y = _normalise("rms_norm", self.normalized_shape, eps, x, weight)
        return super().forward(x) if y is None else y


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, as one kernel each way."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if _is_small(input, weight, _SMALL_LAYER_NORM):
            return torch.layer_norm(input, self.normalized_shape, weight, self.bias, self.eps)
        y = _normalise("layer_norm", self.normalized_shape, self.eps, input, weight, self.bias)
        return super().forward(input) if y is None else y

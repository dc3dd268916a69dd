"""`opweld::call`, the op that stands for a module's call in a graph that PyTorch traces.

Any back end can run it. opweld's own inlines the module's graph instead, in `inlining.py`.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._autograd import input_gradients, remember_outputs
from .._callee import Callee, Port, find
from .._native import Error, Size
from . import runner  # noqa: F401  (It lends PyTorch's threads to the calls.)
from .builder import BY_NAME, DTYPES

# The symbol for any number of leading axes.
LEADING = "..."

Number = TypeVar("Number")

_LIBRARY = torch.library.Library("opweld", "FRAGMENT")
_LIBRARY.define("call(Tensor[] inputs, str module) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
CALL = torch.ops.opweld.call.default

# Nothing says when PyTorch is done with a graph that it has traced, so its modules are kept.
_traced: set[Callee] = set()


def _run(inputs: list[Tensor], module: str) -> list[Tensor]:
    return list(find(module).engine.run(tuple(inputs), (), True))


def _symbol(size: int | Size) -> str | None:
    return size.symbol() if isinstance(size, Size) else None


def bind(ports: Sequence[Port], shapes: Sequence[Sequence[Number]]) -> dict[str, list[Number]]:
    """The axes that each symbol stands for, in the first input that has it. Only `...` may stand
    for more or fewer than one.
    """
    axes: dict[str, list[Number]] = {}
    for port, shape in zip(ports, shapes, strict=True):
        declared = port.shape
        if declared and _symbol(declared[0]) == LEADING:
            declared = declared[1:]
            axes.setdefault(LEADING, list(shape[: len(shape) - len(declared)]))
        for size, found in zip(reversed(declared), reversed(shape), strict=False):
            if symbol := _symbol(size):
                axes.setdefault(symbol, [found])
    return axes


def _evaluate(size: int | Size, axes: dict[str, list[Any]]) -> Any:
    """As an int or a SymInt."""

    def factor(own: str | tuple[str, int | Size, int | Size]) -> Any:
        if isinstance(own, str):
            if own not in axes:
                # The module's data decide it.
                axes[own] = [torch.library.get_ctx().new_dynamic_size()]
            return math.prod(axes[own])
        function, *args = own
        a, b = (_evaluate(arg, axes) for arg in args)
        if function == "div":
            return a // torch.sym_max(b, 1)
        if function == "broadcast":
            return b if a == 1 else a
        return torch.sym_min(a, b) if function == "min" else torch.sym_max(a, b)

    if isinstance(size, int):
        return size
    return sum(number * math.prod(map(factor, factors)) for number, factors in size.terms())


def _shape(port: Port, axes: dict[str, list[Any]]) -> list[Any]:
    shape = []
    for size in port.shape:
        shape += axes[LEADING] if _symbol(size) == LEADING else [_evaluate(size, axes)]
    return shape


def _check(port: Port, x: Tensor, axes: dict[str, list[Any]]) -> None:
    """PyTorch learns from this which sizes are equal."""
    expected = _shape(port, axes)
    found = DTYPES.get(x.dtype, x.dtype)

    def message() -> str:
        return (
            f"input `{port.name}`: expected {port.dtype}{expected}, but found {found}{[*x.shape]}"
        )

    torch._check_with(Error, found == port.dtype and x.dim() == len(expected), message)
    for size, own in zip(expected, x.shape, strict=True):
        torch._check_with(Error, size == own, message)


def _fake(inputs: list[Tensor], module: str) -> list[Tensor]:
    callee = find(module)
    _traced.add(callee)
    if len(inputs) != len(callee.inputs):
        names = ", ".join(port.name for port in callee.inputs)
        raise Error(f"expected the inputs [{names}], but found {len(inputs)} tensor(s)")
    axes = bind(callee.inputs, [x.shape for x in inputs])
    for port, x in zip(callee.inputs, inputs, strict=True):
        _check(port, x, axes)
    return [
        inputs[0].new_empty(_shape(port, axes), dtype=BY_NAME[port.dtype])
        for port in callee.outputs
    ]


def _remember(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
    tensors, module = inputs
    ctx.callee = find(module)
    ctx.save_for_backward(*tensors)
    remember_outputs(ctx, output)


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
    def call(callee: Callee, inputs: Sequence[Any]) -> Any:
        return CALL(inputs, callee.key)

    wanted, *_ = ctx.needs_input_grad
    return input_gradients(ctx, ctx.saved_tensors, wanted, gradients, call), None


_LIBRARY.impl("call", _run, "CompositeExplicitAutograd")
torch.library.register_fake(CALL, _fake, lib=_LIBRARY)
torch.library.register_autograd(CALL, _backward, setup_context=_remember, lib=_LIBRARY)

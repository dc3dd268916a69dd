"""PyTorch ops that are each defined by one formula in the IR.

Called eagerly, such an op compiles its formula once, with a symbol for the row count. Under
opweld's back end the formula is its lowering, and so fuses with the ops around it. Any other back
end traces it as one op.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from .._native import Error, Size
from .builder import DTYPES, Type, Value
from .ops import LOWERINGS, Context
from .runner import Runner, Settings, target_of

# It takes a `Context` and the op's arguments, as any lowering does.
Formula = Callable[..., Sequence[Value]]
# The same for a function that has one result, to be differentiated.
Function = Callable[..., Value]

_LIBRARY = torch.library.Library("opweld", "FRAGMENT")
_ROWS = Size("rows")


class _Program:
    """A formula, for arguments of these types and settings."""

    def __init__(self, name: str, formula: Formula, device: torch.device, args: Any) -> None:
        g = Context(name)
        g.device = self._device = device
        operands = [
            g.input(f"x{position}", arg) if isinstance(arg, Type) else arg
            for position, arg in enumerate(args)
        ]
        results = formula(g, *operands)
        self.results = [Type(result.dtype, result.shape) for result in results]
        self._graph = g.finish(results)
        # It has only the inputs that its results depend on.
        self._positions = [int(name.removeprefix("x")) for name in self._graph.input_names()]

    @cached_property
    def _runner(self) -> Runner:
        if target_of(self._device) is None:
            raise Error(f"opweld has no target for {self._device}; use a CPU or a CUDA device")
        return Runner(self._graph, self._device, Settings())

    def run(self, args: Sequence[Any]) -> list[Tensor]:
        return list(self._runner(*[args[position] for position in self._positions]))


def define(name: str, signature: str, formula: Formula, with_rows: int = 1) -> Any:
    """Defines `opweld::name(signature) -> Tensor[]`, which has no gradient.

    The first `with_rows` arguments have the row count as their first axis, unless they are scalars.
    """

    @cache
    def program(device: torch.device, *args: Any) -> _Program:
        return _Program(name, formula, device, args)

    def described(position: int, arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return tuple(arg) if isinstance(arg, list) else arg
        if arg.dtype not in DTYPES:
            raise Error(f"opweld has no dtype for {arg.dtype}; cast the operand of `{name}`")
        if position < with_rows and arg.dim() > 0:
            return Type(arg.dtype, (_ROWS, *map(int, arg.shape[1:])))
        return Type(arg.dtype, tuple(map(int, arg.shape)))

    def program_for(args: Sequence[Any]) -> _Program:
        return program(args[0].device, *map(described, range(len(args)), args))

    def fake(*args: Any) -> list[Tensor]:
        first = args[0]
        return [
            first.new_empty([first.shape[0] if n == _ROWS else n for n in shape], dtype=dtype)
            for dtype, shape in program_for(args).results
        ]

    def run(*args: Any) -> list[Tensor]:
        # PyTorch would drop the tangents in silence.
        if torch.autograd.forward_ad._current_level >= 0:
            raise Error(f"`opweld::{name}` has no forward-mode derivative; use `backward` instead")
        return program_for(args).run(args)

    _LIBRARY.define(f"{name}({signature}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.opweld, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    LOWERINGS[op] = formula
    return op


def gradients_of(function: Function) -> Formula:
    """The formula that takes `dy`, then the function's arguments, and then which are `wanted`."""

    def formula(g: Context, dy: Value, *settings: Any) -> list[Value]:
        *args, wanted = settings

        def of_variables(*variables: Value) -> Value:
            given = dict(zip(wanted, variables, strict=True))
            return function(g, *(given.get(position, arg) for position, arg in enumerate(args)))

        return g.gradients(of_variables, [args[position] for position in wanted], dy)

    return formula


def define_gradient(name: str, signature: str, formula: Formula, with_rows: int = 1) -> Any:
    """Defines the op that gives the gradients of one with this signature, for `pull_back`."""
    own_signature = f"Tensor dy, {signature}, int[] wanted"
    op = define(f"{name}_backward", own_signature, formula, with_rows + 1)

    def refuse(*_: Any) -> None:
        raise Error(f"`opweld::{name}` has no second derivative; use `torch.nn`'s layers for that")

    torch.library.register_autograd(op, refuse, lib=_LIBRARY)
    return op


def remember(ctx: Any, args: Sequence[Any]) -> None:
    ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
    ctx.settings = [None if isinstance(arg, Tensor) else arg for arg in args]


def pull_back(gradient: Any, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """The backward pass of an op whose arguments were given to `remember`."""
    saved = zip(ctx.saved_tensors, ctx.settings, strict=True)
    args = [setting if tensor is None else tensor for tensor, setting in saved]
    # The first argument's gradient is always made, so that a first layer shares the others' code.
    wanted = [i for i, is_needed in enumerate(ctx.needs_input_grad) if is_needed or i == 0]
    found = dict(zip(wanted, gradient(dy, *args, wanted), strict=True))
    return tuple(found.get(position) for position in range(len(args)))


def define_differentiable(
    name: str, signature: str, function: Function, gradients: Formula, with_rows: int = 1
) -> Any:
    """Like `define`, for one result. The backward pass saves only the arguments."""
    op = define(name, signature, lambda *args: [function(*args)], with_rows)
    gradient = define_gradient(name, signature, gradients, with_rows)
    torch.library.register_autograd(
        op,
        lambda ctx, dys: pull_back(gradient, ctx, dys[0]),
        setup_context=lambda ctx, inputs, output: remember(ctx, inputs),
        lib=_LIBRARY,
    )
    return op


def as_rows(x: Tensor, width: int, what: str) -> Tensor:
    """With its leading axes as one."""
    if x.dim() == 0 or x.shape[-1] != width:
        raise Error(
            f"expected {what} with a last axis of {width}, but found the shape {[*x.shape]}"
        )
    return x.unsqueeze(0).flatten(0, -2)


def with_leading_axes(rows: Tensor, x: Tensor) -> Tensor:
    """A new tensor of rows, with the leading axes of `x`. As with `matmul`, it is no view."""
    return torch.ops.aten._unsafe_view(rows, [*x.shape[:-1], rows.shape[-1]])


def check_choice(what: str, given: str, known: Collection[str]) -> None:
    if given not in known:
        raise Error(f"expected `{what}` to be one of [{', '.join(known)}], but found `{given}`")

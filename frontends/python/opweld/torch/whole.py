"""Keeps some of PyTorch's functions from being taken apart before the back end sees them.

Its tracing spells interpolation as a gather for each corner, and a circular pad as a chain of
copies. While Dynamo's graph is traced, those calls are made to ops of opweld's own instead.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import fx
from torch.nn import functional
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import circular, interpolation

# Each takes the function's arguments, and gives `None` for a call that it leaves to PyTorch.
_SUBSTITUTES: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.interpolate: interpolation.interpolate,
    functional.pad: circular.pad,
    torch._C._nn.pad: circular.pad,
}


def is_plain(x: Any) -> bool:
    """Whether opweld's ops can take it. They have no rules for `torch.func` or for forward mode."""
    return (
        isinstance(x, torch.Tensor)
        and not is_traceable_wrapper_subclass(x)
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


class _Substituting(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _SUBSTITUTES and args and is_plain(args[0]):
            result = _SUBSTITUTES[function](*args, **kwargs)
            if result is not None:
                return result
        return function(*args, **kwargs)


def _is_pytorchs(function: FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] == "torch"


def _may_substitute(node: fx.Node) -> bool:
    if node.op != "call_function":
        return bool(node.op == "call_module")
    if node.target not in _SUBSTITUTES:
        # Dynamo has not looked inside a function of the user's that is allowed in its graph.
        return isinstance(node.target, FunctionType) and not _is_pytorchs(node.target)
    return node.target is functional.interpolate or "circular" in (
        *node.args,
        *node.kwargs.values(),
    )


def keeping_whole(module: fx.GraphModule) -> AbstractContextManager[Any]:
    """To be entered while Dynamo's graph is traced. It slows that, so only where it has a use."""
    graphs = [own.graph for own in module.modules() if isinstance(own, fx.GraphModule)]
    has_use = any(_may_substitute(node) for graph in graphs for node in graph.nodes)
    return _Substituting() if has_use else nullcontext()

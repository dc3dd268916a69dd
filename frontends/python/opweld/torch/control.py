"""`torch.cond` and `torch.while_loop`, which Python runs over their compiled graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

Function = Callable[..., Any]


def _cond(if_true: Function, if_false: Function) -> Function:
    def cond(condition: Any, operands: Sequence[Any]) -> Any:
        return if_true(*operands) if condition else if_false(*operands)

    return cond


def _while_loop(goes_on: Function, body: Function) -> Function:
    def while_loop(initial: Sequence[Any], fixed: Sequence[Any]) -> Any:
        carried = initial
        while goes_on(*carried, *fixed):
            carried = body(*carried, *fixed)
        if carried is initial:
            # No result may be an operand itself.
            return [x.clone() if isinstance(x, torch.Tensor) else x for x in initial]
        return carried

    return while_loop


# Each takes the op's graphs, and gives a function of its other arguments.
OPS: dict[Any, Callable[[Function, Function], Function]] = {
    torch.ops.higher_order.cond: _cond,
    torch.ops.higher_order.while_loop: _while_loop,
}


def is_graph(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(getattr(module, node.target), fx.GraphModule)

"""Lowers a module's call to the module's own ops, which then fuse with those around it."""

from torch import fx

from .._callee import Port, find
from .._native import Size
from .builder import UnsupportedError, Value, product
from .custom_op import CALL, bind
from .ops import Context
from .ops.table import lowers


def _obstacle(module: str) -> str | None:
    """Why the module cannot be inlined."""
    callee = find(module)
    if callee.primal is None:
        return "a module that has kept no graph; compile it with `differentiable=True`"

    def symbols(ports: list[Port]) -> set[str]:
        sizes = [size for port in ports for size in port.shape if isinstance(size, Size)]
        return {symbol for size in sizes for symbol in size.symbols()}

    if not symbols(callee.outputs) <= symbols(callee.inputs):
        return "a module whose data decide the shape of an output"
    return None


def stays_a_call(node: fx.Node) -> bool:
    """Whether it calls a module that runs by itself, between two segments. That is no fallback."""
    return node.target is CALL and _obstacle(node.args[1]) is not None


@lowers("opweld::call")
def call(g: Context, inputs: list[Value], module: str) -> list[Value]:
    if obstacle := _obstacle(module):
        raise UnsupportedError(obstacle)
    callee = find(module)
    assert callee.primal is not None
    axes = bind(callee.inputs, [x.shape for x in inputs])
    sizes = {symbol: product(own) for symbol, own in axes.items()}
    made = g.graph.inline(callee.primal.rounded(), [x.index for x in inputs], sizes)
    # The axes that `...` stands for are one axis in the module.
    results = zip(made, g.results, strict=True)
    return [Value(g, typed).reshape(*ty.shape) for typed, ty in results if ty]

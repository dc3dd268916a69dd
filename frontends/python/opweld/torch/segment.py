"""A run of ATen ops that becomes one of opweld's graphs."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from .._native import Size
from . import policies
from .builder import Type, UnsupportedError, Value, inverse, product
from .layout import memory_order
from .ops import LOWERINGS, VIEWS, Context, Scalar, operands
from .runner import serves
from .symbols import SYMBOLIC, Symbols

_PLAIN = (bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def is_view(node: fx.Node) -> bool:
    """Whether it is a view that opweld and PyTorch can each make from its base at need."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target in VIEWS and serves(node.args[0].meta["val"])


def is_sized_by_data(node: fx.Node) -> bool:
    """Whether it makes a tensor with a size that nothing before it gives."""
    return bool(node.meta.get("unbacked_bindings")) and isinstance(node.meta["val"], torch.Tensor)


class Segment:
    def __init__(
        self, name: str, symbols: Symbols, constant: Callable[[fx.Node], torch.Tensor | None]
    ) -> None:
        self.g = Context(name)
        self._symbols, self._constant = symbols, constant
        self.device: torch.device | None = None
        self._values: dict[fx.Node, Any] = {}
        # The nodes that it computes, views aside.
        self.computed: dict[fx.Node, None] = {}
        # The tensors that it reads, by the name of the input.
        self.inputs: dict[str, fx.Node] = {}
        # The new values of the tensors that it updates.
        self.updates: dict[fx.Node, Value] = {}

    def add(self, node: fx.Node) -> None:
        self._values[node] = self._lower(node)
        self.computed[node] = None

    def update(self, tensor: fx.Node, source: fx.Node) -> None:
        new = _conformed(self.value(source), self._type(tensor.meta["val"]))
        self._values = {node: value for node, value in self._values.items() if not is_view(node)}
        self.updates[tensor] = self._values[tensor] = new

    def value(self, node: fx.Node) -> Any:
        if node not in self._values:
            self._values[node] = self._lower(node) if is_view(node) else self._given(node)
        return self._values[node]

    def _lower(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            return self.value(node.args[0])[node.args[1]]
        if node.target not in LOWERINGS:
            raise UnsupportedError("")
        example = self._example(node)
        several = isinstance(example, list | tuple)
        examples = list(example or ()) if several else [example]
        types = [self._type(x) if isinstance(x, torch.Tensor) else None for x in examples]
        args = [self._argument(arg) for arg in operands(node).values()]
        self.g.graph.label(node.name)
        self.g.graph.precision(policies.of(node))
        self.g.results, self.g.device = types, self.device or self.g.device
        results = LOWERINGS[node.target](self.g, *args)
        if example is None:
            return results
        if not several:
            return _conformed(results, self.g.result)
        made: list[Value | None] = [None] * len(types)
        for user in node.users:
            position = user.args[1] if user.target is operator.getitem else len(results)
            if user.users and (ty := types[position]):
                if position >= len(results):
                    raise UnsupportedError(f"its result {position}")
                made[position] = _conformed(results[position], ty)
        return made

    def _example(self, node: fx.Node) -> Any:
        """What PyTorch has traced of the node's results, unless only its lowering has the sizes."""
        return None if is_sized_by_data(node) else node.meta.get("val")

    def _type(self, example: torch.Tensor) -> Type:
        if not serves(example) or example.is_neg():
            raise UnsupportedError(f"{example.dtype} on {example.device}, {example.layout}")
        return Type(example.dtype, tuple(map(self._symbols.size, example.shape)))

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, fx.Node):
            return self.value(arg)
        if isinstance(arg, list | tuple):
            return [self._argument(item) for item in arg]
        if arg is None or isinstance(arg, _PLAIN):
            return arg
        raise UnsupportedError(f"an argument of type {type(arg).__name__}")

    def _given(self, node: fx.Node) -> Any:
        tensor = self._constant(node)
        example = node.meta.get("val", tensor)
        if isinstance(example, torch.SymInt):
            size = self._symbols.size(example)
            if isinstance(size, Size) and not self._symbols.fits(example.node.expr):
                self.g.numbers.setdefault(size, node)
            return size
        if isinstance(example, SYMBOLIC):
            dtype = torch.float64 if isinstance(example, torch.SymFloat) else torch.bool
            number = self.g.scalar_input(Scalar(node, dtype))
            number.is_number = True
            return number
        if not isinstance(example, torch.Tensor):
            return self._argument(example)
        dtype, shape = self._type(example)
        if tensor is not None:
            return self.g.constant(tensor.cpu())
        # A tensor whose axes are permuted is read as it lies.
        order, self.inputs[node.name] = memory_order(example), node
        stored = self.g.input(node.name, Type(dtype, tuple(shape[axis] for axis in order)))
        return stored.permute(inverse(order))


def _conformed(value: Value, ty: Type) -> Value:
    """Cast, and reshaped or broadcast, to the type that PyTorch gives the result."""
    value = value.to(ty.dtype)
    if value.shape == ty.shape:
        return value
    stretches = value.rank < len(ty.shape) or 1 in value.shape
    if value.rank > len(ty.shape) or not stretches or value.count == product(ty.shape):
        return value.reshape(*ty.shape)
    return value.broadcast(ty.shape)

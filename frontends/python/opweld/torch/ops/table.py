"""The table of lowerings.

A lowering takes a `Context` and every argument of the op's schema, in order. Tensors are `Value`s,
and symbolic integers `Size`s. What it returns is cast to the dtype that PyTorch gives the result,
and reshaped or broadcast to its shape, so it need not see to promotion's last step or `keepdim`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from ..._native import Size
from ..builder import Builder, Dim, Operand, Type, Value

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}
# Those whose results alias their operand.
VIEWS: set[Any] = set()


class Scalar(NamedTuple):
    """A number that Python computes at each call, and passes as a tensor of no axes."""

    node: fx.Node
    dtype: torch.dtype
    # Whether an integer from 2^63 up to 2^64 keeps its bits as an int64, and is no error.
    wraps: bool = False


class Context(Builder):
    SEED = "seed.0"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # The types that PyTorch gives the results of the op at hand.
        self.results: list[Type | None] = []
        self.device = torch.device("cpu")
        self._seed: Value | None = None
        self._streams = 0
        # The integers that may pass 64 bits on their way, with the nodes that compute them.
        self.numbers: dict[Size, fx.Node] = {}
        # By the name of the input.
        self.scalars: dict[str, Scalar] = {}
        self._scalar_values: dict[Scalar, Value] = {}

    @property
    def result(self) -> Type:
        assert self.results[0], "the first result is a tensor"
        return self.results[0]

    def operand(self, x: Operand, dtype: torch.dtype) -> Value:
        if not isinstance(x, Size) or x not in self.numbers:
            return super().operand(x, dtype)
        if dtype.is_floating_point:
            return self.scalar_input(Scalar(self.numbers[x], torch.float64)).to(dtype)
        return self.scalar_input(Scalar(self.numbers[x], torch.int64, wraps=True)).to(dtype)

    def scalar_input(self, scalar: Scalar) -> Value:
        if scalar not in self._scalar_values:
            name = f"scalar.{len(self.scalars)}"
            self.scalars[name] = scalar
            self._scalar_values[scalar] = self.input(name, Type(scalar.dtype, ()))
        return self._scalar_values[scalar]

    def random_bits(self, count: Dim) -> Value:
        """A stream of its own, from the seed that each call draws from PyTorch's generator."""
        if self._seed is None:
            self._seed = self.input(self.SEED, Type(torch.int64, ())).to(torch.uint64)
        self._streams += 1
        seed = self._seed.op("random_bits", self.operand(self._streams, torch.uint64))
        return seed.op("random_bits", self.iota(count).to(torch.uint64))


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Registers a lowering of ops such as `relu`, `add.Tensor` and `prims::iota`."""

    def register(lowering: Lowering) -> Lowering:
        for name in names.split():
            namespace, _, name = name.rpartition("::")
            packet, _, overload = name.partition(".")
            op = getattr(
                getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default"
            )
            LOWERINGS[op] = lowering
            if op.is_view:
                VIEWS.add(op)
        return lowering

    return register


@cache
def _defaults(op: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def operands(node: fx.Node) -> dict[str, Any]:
    """Every argument of the node's schema, by name and in order."""
    defaults = _defaults(node.target)
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def with_axis(x: Value, dim: int) -> tuple[Value, int]:
    """PyTorch lets a scalar stand for a vector of one entry."""
    x = x.at_least(1)
    return x, dim % x.rank

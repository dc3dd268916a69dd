"""The table of lowerings.

A lowering takes a `Context` and every argument of the op's schema, in order. Tensors are `Value`s,
and symbolic integers `Size`s. What it returns is cast to the dtype that PyTorch gives the result,
and reshaped or broadcast to its shape, so it need not see to promotion's last step or `keepdim`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import fx

from ..builder import Builder, Dim, Type, Value

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}
# Those whose results alias their operand.
VIEWS: set[Any] = set()


class Context(Builder):
    SEED = "seed.0"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # The types that PyTorch gives the results of the op at hand.
        self.results: list[Type | None] = []
        self.device = torch.device("cpu")
        self._seed: Value | None = None
        self._streams = 0

    @property
    def result(self) -> Type:
        assert self.results[0], "the first result is a tensor"
        return self.results[0]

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

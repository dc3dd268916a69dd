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


class _Lowerings(dict[Any, Callable[..., Any]]):
    """By op. Those of a library that may be imported later, or never, are by the op's name."""

    def __contains__(self, op: object) -> bool:
        return super().__contains__(op) or super().__contains__(str(op))

    def __missing__(self, op: object) -> Callable[..., Any]:
        if isinstance(op, str):
            raise KeyError(op)
        return self[str(op)]


LOWERINGS = _Lowerings()
# Those whose results alias their operand.
VIEWS: set[Any] = set()


class Scalar(NamedTuple):
    """A number that Python computes at each call, and passes as a tensor of no axes."""

    node: fx.Node
    dtype: torch.dtype
    # Whether an integer from 2^63 up to 2^64 keeps its bits as an int64, and is no error.
    wraps: bool = False


class Origin(NamedTuple):
    """The op that made a value, and its operands."""

    op: str
    args: tuple[Value, ...]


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
        # These three are by the index of a value.
        self._origins: dict[int, Origin] = {}
        self._perms: dict[int, list[int]] = {}
        self._tensors: dict[int, torch.Tensor] = {}

    def add(self, op: str, *args: Value, **attributes: Any) -> Value:
        value = super().add(op, *args, **attributes)
        self._origins[value.index] = Origin(op, args)
        if op == "transpose":
            self._perms[value.index] = attributes["perm"]
        return value

    def constant(self, tensor: torch.Tensor) -> Value:
        value = super().constant(tensor)
        self._tensors[value.index] = tensor
        return value

    def origin_of(self, x: Value) -> Origin:
        return self._origins.get(x.index, Origin("", ()))

    def swaps_last_axes(self, x: Value) -> bool:
        """Whether it is a transpose that does nothing else."""
        return self._perms.get(x.index) == [*range(x.rank - 2), x.rank - 1, x.rank - 2]

    def tensor_of(self, x: Value) -> torch.Tensor | None:
        """Its elements, if it is a constant that has at most been reshaped, transposed or cast."""
        op, args = self.origin_of(x)
        if op not in ("reshape", "transpose", "cast"):
            return self._tensors.get(x.index)
        source = self.tensor_of(args[0])
        if source is None or not all(isinstance(size, int) for size in x.shape):
            return None
        if op == "transpose":
            return source.permute(self._perms[x.index])
        return source.detach().reshape(x.shape).to(x.dtype)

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

"""Builds opweld's graphs with PyTorch's dtypes and Python's operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from .._native import Graph, Size

Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]

DTYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
}
BY_NAME = {name: dtype for dtype, name in DTYPES.items()}


class UnsupportedError(Exception):
    """opweld cannot compute this exactly as PyTorch does. The message says what."""


class Type(NamedTuple):
    dtype: torch.dtype
    shape: Shape


def wide(dtype: torch.dtype) -> torch.dtype:
    """What PyTorch computes a dtype's arithmetic in."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)


def channels_last(rank: int) -> list[int]:
    """The order of axes that has an image's channels last."""
    return [0, *range(2, rank), 1]


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def _binary(op: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        operands = (self, self.g.operand(other, self.dtype))
        return self.g.elementwise(op, *(operands[::-1] if reflected else operands))

    return method


class Value:
    """A node of the graph. Operators take another of the same dtype, or a number."""

    __slots__ = ("dtype", "g", "index", "is_input", "is_number", "repeated", "shape", "stored")

    def __init__(self, g: Builder, typed: tuple[int, str, list[Dim]]) -> None:
        self.g, self.index = g, typed[0]
        self.dtype: torch.dtype = BY_NAME[typed[1]]
        self.shape: Shape = tuple(typed[2])
        self.is_input = False
        # Whether it stands for a Python number, which counts for less in promotion.
        self.is_number = False
        # The input that it is a transpose of, and that transpose's order.
        self.stored: tuple[Value, list[int]] | None = None
        # What it is a broadcast of, at its own rank.
        self.repeated: Value | None = None

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    # Integers round toward zero.
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    eq, ne, min, max = _binary("eq"), _binary("ne"), _binary("min"), _binary("max")

    def __neg__(self) -> Value:
        return self.op("neg")

    def __abs__(self) -> Value:
        return self.op("abs")

    def __invert__(self) -> Value:
        return self.op("not")

    def __bool__(self) -> bool:
        raise UnsupportedError("an argument that is known only at run time")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Dim:
        return product(self.shape)

    def op(self, name: str, *others: Value, **attributes: Any) -> Value:
        """An op of the text form, with this value as its first operand."""
        return self.g.add(name, self, *others, **attributes)

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.op("cast", to=DTYPES[dtype])

    def wide(self) -> Value:
        return self.to(wide(self.dtype))

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        like = if_true if isinstance(if_true, Value) else if_false
        dtype = like.dtype if isinstance(like, Value) else torch.int64
        choices = (self.g.operand(choice, dtype) for choice in (if_true, if_false))
        return self.g.elementwise("select", self, *choices)

    def reshape(self, *shape: Dim) -> Value:
        return self if shape == self.shape else self.op("reshape", shape=shape)

    def with_axes(self, axis: int, count: int, *sizes: Dim) -> Value:
        """Reshaped, with `sizes` in place of `count` axes from `axis` on."""
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + count :])

    def at_least(self, rank: int) -> Value:
        return self.with_axes(0, 0, *[1] * (rank - self.rank))

    def along(self, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along that axis of that many."""
        return self.with_axes(1, 0, *[1] * (rank - axis - 1))

    def permute(self, perm: Sequence[int]) -> Value:
        if list(perm) == sorted(perm):
            return self
        if self.stored is not None:
            stored, first = self.stored
            return stored.permute([first[axis] for axis in perm])
        result = self.op("transpose", perm=list(perm))
        result.stored = (self, list(perm)) if self.is_input else None
        return result

    @property
    def has_channels_last(self) -> bool:
        """Whether it is an input that lies in memory so."""
        return self.rank > 2 and bool(
            self.stored and self.stored[1] == inverse(channels_last(self.rank))
        )

    def slice(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        return self.op("slice", axis=axis, start=start, len=length, step=step)

    def pad(self, pads: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
        """`pads` are those of the last axes."""
        pads = [*[(0, 0)] * (self.rank - len(pads)), *pads]
        return self.op("pad", self.g.operand(fill, self.dtype), pads=pads)

    def reduce(self, kind: str, axes: Iterable[int]) -> Value:
        return self.op(f"reduce_{kind}", axes=sorted(axes), keep=True)

    def matching(self, shape: Sequence[Dim]) -> Value:
        """Relabelled with the sizes of a shape that PyTorch has found it to broadcast with.

        PyTorch may know two sizes to be equal that are spelled differently. The call checks it.
        """
        sizes = list(self.shape)
        for axis in range(-min(len(sizes), len(shape)), 0):
            if sizes[axis] != 1 and shape[axis] != 1:
                sizes[axis] = shape[axis]
        return self.reshape(*sizes)

    def broadcast(self, shape: Sequence[Dim]) -> Value:
        # A size may be spelled as a formula here, and be known to be 1 there.
        ends = zip(reversed(self.shape), reversed(shape), strict=False)
        sizes = [1 if own == 1 else wanted for own, wanted in ends]
        x = self.reshape(*reversed(sizes))
        if x.shape == tuple(shape):
            return x
        result = x.op("broadcast", shape=list(shape))
        result.repeated = x.at_least(len(shape))
        return result


Operand: TypeAlias = Value | float | Size


class Builder:
    def __init__(self, name: str) -> None:
        self.graph = Graph(name)

    def input(self, name: str, ty: Type) -> Value:
        value = Value(self, self.graph.input(name, DTYPES[ty.dtype], ty.shape))
        value.is_input = True
        return value

    def constant(self, tensor: torch.Tensor) -> Value:
        return Value(self, self.graph.constant(tensor))

    def add(self, op: str, *args: Value, **attributes: Any) -> Value:
        return Value(self, self.graph.add(op, [arg.index for arg in args], attributes))

    def operand(self, x: Operand, dtype: torch.dtype) -> Value:
        if isinstance(x, Value):
            return x.to(dtype)
        if isinstance(x, Size):
            return self.add("size", of=x).to(dtype)
        return Value(self, self.graph.scalar(DTYPES[dtype], x))

    def elementwise(self, op: str, *args: Value) -> Value:
        matched = list(args[:1])
        for arg in args[1:]:
            for earlier in matched:
                arg = arg.matching(earlier.shape)
            matched.append(arg)
        return self.add(op, *matched)

    def iota(self, length: Dim) -> Value:
        return self.add("iota", len=length)

    def bind_size(self, count: Value) -> Dim:
        """A size that each call takes from an int64 scalar."""
        return self.graph.bind_size(count.index)

    def loop(
        self,
        trips: Dim,
        carried: Sequence[Value],
        fixed: Sequence[Value],
        body: Callable[..., Sequence[Value]],
    ) -> list[Value]:
        """The last carried values, and then the body's further results, stacked.

        `body` takes the trip's number, the carried values and the fixed ones.
        """
        inner = Builder("body")
        inner.graph = self.graph.nested("body")
        operands = [*carried, *fixed]
        types = [Type(torch.int64, ()), *(Type(x.dtype, x.shape) for x in operands)]
        results = body(*(inner.input(f"x{number}", ty) for number, ty in enumerate(types)))
        made = self.graph.add_loop(inner.region(results, operands), trips, len(carried), False)
        return [Value(self, typed) for typed in made]

    def region(
        self, results: Sequence[Value], operands: Sequence[Value]
    ) -> tuple[Graph, list[int], list[int]]:
        """This graph as a branch or a loop's body, whose inputs take the outer `operands`."""
        return self.graph, [y.index for y in results], [x.index for x in operands]

    def gradients(self, f: Callable[..., Value], args: Sequence[Value], dy: Value) -> list[Value]:
        """The gradients of `f`'s arguments by opweld's own rules, for that of its result."""
        # Nodes of their own keep arguments apart that are the same value.
        variables = [arg.op("reshape", shape=arg.shape) for arg in args]
        y = f(*variables).reshape(*dy.shape).to(dy.dtype)
        gradients = self.graph.gradients(y.index, dy.index, [x.index for x in variables])
        return [Value(self, typed) for typed in gradients]

    def finish(self, outputs: Sequence[Value]) -> Graph:
        """The graph, with only the inputs that these outputs need."""
        return self.graph.finish([(f"y{number}", y.index) for number, y in enumerate(outputs)])

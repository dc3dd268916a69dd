"""Builds a graph from Python, with operators and with the IR's ops by name.

>>> import opweld
>>> g = opweld.Graph("swiglu")
>>> gate = g.input("gate", "f32", [..., "n"])
>>> up = g.input("up", "f32", [..., "n"])
>>> g.output(y=gate.silu() * up)
>>> opweld.compile(g)
<opweld.Module (gate: f32[..., n], up: f32[..., n]) -> (y: f32[..., n])>
"""

from __future__ import annotations

import difflib
import numbers
import re
from collections.abc import Callable, Sequence
from functools import partial
from types import EllipsisType
from typing import Any

import numpy as np

from . import _native
from ._native import Error, Size

_OPS = frozenset(_native.Graph.op_names())
# NumPy's and PyTorch's names differ from the IR's by these parts.
_SHORTER = {"float8_": "f8", "float": "f", "uint": "u", "int": "i", "fn": ""}


def _operator(op: str) -> Callable[[Value, Any], Value]:
    return lambda value, other: value.graph.op(op, value, other)


def _reflected(op: str) -> Callable[[Value, Any], Value]:
    return lambda value, other: value.graph.op(op, other, value)


class Value:
    """A tensor in a graph. Each op is a method, which takes it as the first operand."""

    # Makes an array on the left of an operator leave the work to this class.
    __array_ufunc__ = None

    def __init__(self, graph: Graph, typed: tuple[int, str, list[int | Size]]) -> None:
        self.graph = graph
        self._index, self.dtype, shape = typed
        self.shape = tuple(shape)

    __add__ = _operator("add")
    __radd__ = _reflected("add")
    __sub__ = _operator("sub")
    __rsub__ = _reflected("sub")
    __mul__ = _operator("mul")
    __rmul__ = _reflected("mul")
    __truediv__ = _operator("div")
    __rtruediv__ = _reflected("div")
    __pow__ = _operator("pow")
    __rpow__ = _reflected("pow")
    __matmul__ = _operator("matmul")
    __rmatmul__ = _reflected("matmul")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")
    __eq__ = _operator("eq")  # type: ignore[assignment]
    __ne__ = _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Value:
        return self.graph.op("neg", self)

    def __abs__(self) -> Value:
        return self.graph.op("abs", self)

    def __invert__(self) -> Value:
        return self.graph.op("not", self)

    def __bool__(self) -> bool:
        raise Error("a value has no truth until the graph runs; use `select` or `Graph.cond`")

    def __getattr__(self, name: str) -> Callable[..., Value]:
        _check_op(name)
        return partial(self.graph.op, name, self)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_OPS]

    def __repr__(self) -> str:
        return f"<opweld.Value {self.dtype}{list(self.shape)}>"


class Graph:
    """A graph that is being built, for `opweld.compile`. Each op is checked as it is added.

    Ops are methods, with the operands and attributes of the text form, which `str` gives.
    """

    def __init__(self, name: str = "graph") -> None:
        self._nodes = _native.Graph(name)
        self._count = 0
        self._outputs: dict[str, Value] = {}
        # Every op that was asked for, since a call checks the sizes of the unused ones too.
        self._made: list[int] = []
        # For a branch or a loop's body: the graph around it, and the inputs for its values.
        self._outer: Graph | None = None
        self._captured: dict[int, Value] = {}

    def input(
        self, name: str, dtype: Any, shape: Sequence[int | str | Size | EllipsisType]
    ) -> Value:
        """The next input. A string names a size, and `...` stands for any leading axes."""
        return Value(self, self._nodes.input(name, _dtype(dtype), list(map(_size, shape))))

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """A copy of an array or a tensor, or a number or lists of them, cast to any `dtype`."""
        self._label("constant", None)
        if dtype is not None and isinstance(value, numbers.Real):
            return self._literal(value, _dtype(dtype))
        made = Value(self, self._nodes.constant(value))
        if dtype is None or _dtype(dtype) == made.dtype:
            return made
        return self.op("cast", made, to=dtype)

    def output(self, /, **values: Value) -> None:
        """Makes them the next outputs, under these names."""
        for name, value in values.items():
            if name in self._outputs:
                raise Error(f"two outputs are named `{name}`")
            self._outputs[name] = self._operand(value, "f32")

    def op(
        self,
        op: str,
        /,
        *operands: Any,
        name: str | None = None,
        precision: str | None = None,
        **attributes: Any,
    ) -> Value:
        """Adds an op. A number takes the dtype of the first operand that is a value.

        `name` is what reports and errors call it.
        """
        values = [operand for operand in operands if isinstance(operand, Value)]
        # An op on a region's value belongs in that region, whichever graph was asked.
        graph = max([self, *(value.graph for value in values)], key=Graph._depth)
        # The condition of a `select` says nothing of its choices.
        peers = operands[1:] if op == "select" else operands
        dtype = next((peer.dtype for peer in peers if isinstance(peer, Value)), "f32")
        args = [graph._operand(operand, dtype)._index for operand in operands]
        if op in ("cast", "bitcast", "dequantize") and "to" in attributes:
            attributes["to"] = _dtype(attributes["to"])
        if "shape" in attributes:
            attributes["shape"] = list(map(_size, attributes["shape"]))

        graph._label(op, name)
        graph._nodes.precision(precision)
        made = Value(graph, graph._nodes.add(op, args, attributes))
        graph._made.append(made._index)
        return made

    def cond(
        self, condition: Value, then: Callable[[Graph], Any], otherwise: Callable[[Graph], Any]
    ) -> Value | tuple[Value, ...]:
        """What one of two functions gives, as a bool scalar chooses: a value, or a tuple of them.

        Only that one runs. Each takes a `Graph` to add its ops to, and may use outer values.
        """
        branches = []
        for name, branch in (("then", then), ("else", otherwise)):
            inner = self._nested(name)
            branches.append(inner._region(branch(inner), []))
        self._label("if", None)
        return self._results(self._nodes.add_if(self._own(condition)._index, *branches))

    def loop(
        self, trips: int | str | Size, body: Callable[..., Any], *carried: Value
    ) -> Value | tuple[Value, ...]:
        """The last carried values, and then the body's further results, stacked on a new axis.

        `body` takes a `Graph` to add its ops to, the trip's number and the carried values. It
        returns their next values first, and may use outer values.
        """
        inner = self._nested("body")
        trip = inner.input("trip", "i64", [])
        before = [inner.input(f"carried_{n}", x.dtype, x.shape) for n, x in enumerate(carried)]
        operands = [self._own(value)._index for value in carried]
        region = inner._region(body(inner, trip, *before), operands)
        self._label("loop", None)
        return self._results(self._nodes.add_loop(region, _size(trips), len(carried), False))

    def __getattr__(self, name: str) -> Callable[..., Value]:
        _check_op(name)
        return partial(self.op, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_OPS]

    def __str__(self) -> str:
        return self._finished().text()

    def _finished(self) -> _native.Graph:
        outputs = [(name, value._index) for name, value in self._outputs.items()]
        return self._nodes.with_outputs(outputs, self._made)

    def _label(self, op: str, name: str | None) -> None:
        self._count += 1
        self._nodes.label(name or f"{op}_{self._count}")

    def _operand(self, operand: Any, dtype: str) -> Value:
        if isinstance(operand, Value):
            return self._own(operand)
        if isinstance(operand, Size):
            return self.op("size", of=operand).cast(to=dtype)
        if isinstance(operand, numbers.Real):
            return self.constant(operand, dtype)
        return self.constant(operand)

    def _literal(self, number: Any, dtype: str) -> Value:
        if "f" in dtype:
            return Value(self, self._nodes.scalar(dtype, float(number)))
        limits = range(2)
        if dtype != "bool":
            info = np.iinfo(f"{dtype[0]}{int(dtype[1:]) // 8}")
            limits = range(info.min, info.max + 1)
        if not float(number).is_integer() or int(number) not in limits:
            raise Error(f"{number} is no {dtype}; cast the other operand first")
        return Value(self, self._nodes.scalar(dtype, int(number)))

    def _own(self, value: Value) -> Value:
        """A value of this graph's, or the input through which a region reads an outer one."""
        if value.graph is self:
            return value
        if self._outer is None:
            raise Error(f"{value!r} belongs to another graph; make it an input of this one")
        index = self._outer._own(value)._index
        if index not in self._captured:
            self._captured[index] = self.input(f"outer_{index}", value.dtype, value.shape)
        return self._captured[index]

    def _depth(self) -> int:
        return 0 if self._outer is None else 1 + self._outer._depth()

    def _nested(self, name: str) -> Graph:
        inner = Graph(name)
        inner._nodes = self._nodes.nested(name)
        inner._outer = self
        return inner

    def _region(
        self, results: Any, operands: list[int]
    ) -> tuple[_native.Graph, list[int], list[int]]:
        """It takes the `operands`, and then the outer values that it has used."""
        results = results if isinstance(results, list | tuple) else [results]
        indices = [self._operand(result, "f32")._index for result in results]
        return self._nodes, indices, [*operands, *self._captured]

    def _results(self, made: Sequence[Any]) -> Value | tuple[Value, ...]:
        values = tuple(Value(self, typed) for typed in made)
        return values[0] if len(values) == 1 else values


def _check_op(name: str) -> None:
    if name not in _OPS:
        close = difflib.get_close_matches(name, _OPS, n=1)
        advice = f"did you mean `{close[0]}`?" if close else "docs/ir.md lists them"
        raise AttributeError(f"there is no op `{name}`; {advice}")


def _size(size: int | str | Size | EllipsisType) -> int | Size:
    if isinstance(size, EllipsisType):
        return Size("...")
    return Size(size) if isinstance(size, str) else size


def _dtype(dtype: Any) -> str:
    """The IR's name of a dtype, which may be NumPy's or PyTorch's."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return re.sub("|".join(_SHORTER), lambda found: _SHORTER[found[0]], name)

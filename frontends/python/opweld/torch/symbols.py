"""Dynamo's symbolic numbers: as opweld's sizes, and as Python that computes them at each call."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from .._native import Size
from .builder import Dim, UnsupportedError, product

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Symbols:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._sources: dict[sympy.Symbol, Callable[[], fx.Node]] = {}
        self._sizes: dict[sympy.Expr, Dim] = {}
        # What each of opweld's symbols stands for.
        self.meanings: dict[str, sympy.Expr] = {}

    def learn(self, node: fx.Node, example: Any) -> None:
        """Notes the symbols that can be read off a node of the new graph."""

        def note(number: Any, source: Callable[[], fx.Node]) -> None:
            if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol:
                self._sources.setdefault(number.node.expr, source)

        note(example, lambda: node)
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            for query, numbers in (("size", example.shape), ("stride", example.stride())):
                for axis, number in enumerate(numbers):
                    note(number, partial(self._graph.call_method, query, (node, axis)))

    def knows(self, expression: sympy.Expr) -> bool:
        return all(symbol in self._sources for symbol in expression.free_symbols)

    def compute(self, expression: sympy.Expr) -> fx.Node:
        """Adds the nodes that compute it to the new graph, and gives the last."""
        if expression.is_Symbol:
            return self._sources[expression]()
        symbols = sorted(expression.free_symbols, key=str)
        formula = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
        function = eval(formula, {"__name__": __name__, "math": math, "torch": torch})
        function.__name__ = "compute"
        return self._graph.call_function(function, tuple(map(self.compute, symbols)))

    def size(self, number: int | torch.SymInt) -> Dim:
        if isinstance(number, int):
            return number
        expression = number.node.expr
        if expression not in self._sizes:
            if not self.knows(expression):
                raise UnsupportedError(f"a size of {expression}, which no input gives")
            self._sizes[expression] = self._size(expression, number.node.shape_env)
        return self._sizes[expression]

    def _size(self, expression: sympy.Expr, shapes: Any) -> Dim:
        def is_at_least(least: int, part: sympy.Expr) -> bool:
            return bool(shapes.bound_sympy(part).lower >= least)

        def parts() -> list[Dim]:
            return [self._size(part, shapes) for part in expression.args]

        args = expression.args
        match expression:
            case sympy.Integer():
                return int(expression)
            case sympy.Add() if all(part.is_integer for part in args):
                return sum(parts())
            case sympy.Mul() if all(part.is_integer for part in args):
                return product(parts())
            case sympy.Pow() | functions.PowByNatural() if args[1].is_Integer and args[1] > 0:
                return product(parts()[:1] * int(args[1]))
            case functions.FloorDiv() if is_at_least(1, args[1]):
                dividend, divisor = parts()
                return dividend // divisor
            case functions.Mod() | functions.PythonMod() if is_at_least(1, args[1]):
                dividend, divisor = parts()
                return dividend - dividend // divisor * divisor
            case functions.Min() | sympy.Min():
                return reduce(Size.min, parts())
            case functions.Max() | sympy.Max():
                return reduce(Size.max, parts())
        if is_at_least(0, expression):
            return self._symbol(expression)
        # opweld's symbols are never negative.
        above, below = (functions.Max(part, 0) for part in (expression, -expression))
        return self._symbol(above) - self._symbol(below)

    def _symbol(self, expression: sympy.Expr) -> Size:
        self.meanings[str(expression)] = expression
        return Size(str(expression))


def memory_order(example: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory. It adds no guard, and those of size 1 stay put."""

    def typical(number: int | torch.SymInt) -> int:
        if isinstance(number, int):
            return number
        expression = number.node.expr
        hint = number.node.hint
        return int(
            expression.subs(dict.fromkeys(expression.free_symbols, 8)) if hint is None else hint
        )

    strides = [typical(stride) for stride in example.stride()]
    moving = [
        axis for axis, size in enumerate(example.shape) if typical(size) > 1 and strides[axis]
    ]
    moved = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(moved) if axis in moving else axis for axis in range(example.dim())]

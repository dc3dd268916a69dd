"""Dynamo's symbolic numbers: as opweld's sizes, and as Python that computes them at each call."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from .._native import Size
from .builder import Dim, UnsupportedError, product

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


# No axis is longer: 2^40 entries are a terabyte at the least.
_LONGEST_AXIS = 2**40
# opweld computes sizes in 64 bits, with a sign.
_LIMIT = 2.0**62
_POLYNOMIAL = (sympy.Add, sympy.Mul, sympy.Pow)


class Symbols:
    def __init__(self, old: fx.Graph, graph: fx.Graph) -> None:
        """`old` is PyTorch's graph, and `graph` the new one that is made from it."""
        self._graph = graph
        # The sizes of the tensors' axes. Any other symbol is a Python number, which has no bound.
        self._axes = {
            size.node.expr
            for example in pytree.tree_leaves([node.meta.get("val") for node in old.nodes])
            if isinstance(example, torch.Tensor) and not example.is_nested
            for size in example.shape
            if isinstance(size, torch.SymInt)
        }
        self._sources: dict[sympy.Symbol, Callable[[], fx.Node]] = {}
        self._examples: dict[sympy.Symbol, sympy.Integer] = {}
        self._sizes: dict[sympy.Expr, Dim] = {}
        # What each of opweld's symbols stands for.
        self.meanings: dict[str, sympy.Expr] = {}

    def learn(self, node: fx.Node, example: Any) -> None:
        """Notes the symbols that can be read off a node of the new graph."""

        def note(number: Any, source: Callable[[], fx.Node]) -> None:
            if isinstance(number, SYMBOLIC) and number.node.expr.is_Symbol:
                self._sources.setdefault(number.node.expr, source)
                if isinstance(number.node.hint, int):
                    self._examples[number.node.expr] = sympy.Integer(number.node.hint)

        note(example, lambda: node)
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            for query, numbers in (("size", example.shape), ("stride", example.stride())):
                for axis, number in enumerate(numbers):
                    note(number, partial(self._graph.call_method, query, (node, axis)))
            offset = partial(self._graph.call_method, "storage_offset", (node,))
            note(example.storage_offset(), offset)

    def hints(self, names: Sequence[str]) -> dict[str, int]:
        """What opweld's symbols of these names were in the call that was traced."""
        known = [name for name in names if name in self.meanings]
        found = {name: self.meanings[name].xreplace(self._examples) for name in known}
        return {name: int(size) for name, size in found.items() if size.is_Integer}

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

    def evaluate(self, number: int | torch.SymInt) -> int | fx.Node:
        return number if isinstance(number, int) else self.compute(number.node.expr)

    def fits(self, expression: sympy.Expr) -> bool:
        """Whether it stays within 64 bits at every call."""
        return self._magnitude(expression) < _LIMIT

    def _magnitude(self, expression: sympy.Expr) -> float:
        """A bound on its absolute value."""
        if expression.is_Integer:
            return float(min(abs(int(expression)), _LIMIT))
        if expression in self._axes:
            return float(_LONGEST_AXIS)
        parts = [self._magnitude(part) for part in expression.args]
        match expression:
            case sympy.Add():
                return sum(parts)
            case sympy.Mul():
                return math.prod(parts)
            case functions.FloorDiv() | functions.Mod() | functions.PythonMod():
                return max(parts)
            case functions.Min() | functions.Max() | sympy.Min() | sympy.Max():
                return max(parts)
        return math.inf

    def _may_overflow(self, expression: sympy.Expr) -> bool:
        """Whether its operands may pass 64 bits though it does not, as in `n * n // 10**9`."""
        if isinstance(expression, _POLYNOMIAL):
            return not all(map(self._is_count, expression.args))
        return not all(map(self.fits, expression.args))

    def _is_count(self, expression: sympy.Expr) -> bool:
        """Whether it is a polynomial in sizes, such as `(h - 2) * (w - 2)`. A call checks those."""
        if self.fits(expression):
            return True
        return isinstance(expression, _POLYNOMIAL) and all(map(self._is_count, expression.args))

    def size(self, number: int | torch.SymInt) -> Dim:
        if isinstance(number, int):
            return number
        # Only a literal 1 broadcasts. Where PyTorch has broadcast a size, a guard says it is 1.
        if number.node.hint == 1 and statically_known_true(number == 1):
            return 1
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
            case _ if self._may_overflow(expression):
                pass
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
        return self._opaque(expression, shapes)

    def _opaque(self, expression: sympy.Expr, shapes: Any) -> Dim:
        """Python computes what has no formula, and opweld sees a symbol."""
        if shapes.bound_sympy(expression).lower >= 0:
            return self._symbol(expression)
        # opweld's symbols are never negative.
        above, below = (functions.Max(part, 0) for part in (expression, -expression))
        return self._symbol(above) - self._symbol(below)

    def _symbol(self, expression: sympy.Expr) -> Size:
        name = str(expression)
        # It is then no axis's size but a bound, as in `x[-sys.maxsize :]`, and past any axis's end.
        if not self.fits(expression):
            expression = functions.Min(expression, sympy.Integer(_LONGEST_AXIS), evaluate=False)
        self.meanings[name] = expression
        return Size(name)

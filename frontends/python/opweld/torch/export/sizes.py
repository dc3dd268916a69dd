"""PyTorch's symbolic numbers, where there is no Python to compute them at each call."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx

from ..builder import Builder, Dim, UnsupportedError, Value
from ..ops.division import floor_divide
from ..symbols import Symbols


def _unary(op: str) -> Callable[[Value], Value]:
    return lambda x: x.to(torch.float64).op(op)


def _truncated(x: Value) -> Value:
    return x.to(torch.int64)


# What each of sympy's and PyTorch's functions of two or more numbers is, by the name of its class.
_FOLDS: dict[str, Callable[[Value, Value], Value]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "And": operator.and_,
    "Or": operator.or_,
    "Min": Value.min,
    "Max": Value.max,
    "Equality": Value.eq,
    "Unequality": Value.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "FloorDiv": floor_divide,
    "CleanDiv": floor_divide,
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - floor_divide(a, b) * b),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), lambda a, b: a.op("pow", b)),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: a.to(torch.float64) / b),
}
# The same for those of one number.
_MAPS: dict[str, Callable[[Value], Value]] = {
    "Not": operator.invert,
    "Abs": abs,
    "Identity": lambda x: x,
    "ToFloat": lambda x: x.to(torch.float64),
    "TruncToInt": _truncated,
    "TruncToFloat": lambda x: _truncated(x).to(torch.float64),
    "FloorToInt": lambda x: _truncated(_unary("floor")(x)),
    "CeilToInt": lambda x: _truncated(_unary("ceil")(x)),
    "RoundToInt": lambda x: _truncated(_unary("round")(x)),
    **{f"OpaqueUnaryFn_{op}": _unary(op) for op in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
}
# A float with a larger denominator, such as 0.1, is rounded when it multiplies a size.
_LARGEST_DENOMINATOR = 1 << 12


class Sizes(Symbols):
    """A size is a formula in the inputs' sizes where it can be, and else the graph computes it."""

    def __init__(self, g: Builder, outer: "Sizes | None" = None) -> None:
        """`outer` are those around a branch or a loop's body."""
        super().__init__(fx.Graph(), fx.Graph())
        self._g = g
        self.known: dict[sympy.Expr, Dim] = dict(outer.known) if outer else {}
        # The symbols that stand for a float or a bool of a tensor's.
        self.scalars: dict[sympy.Symbol, Value] = {}

    def knows(self, expression: sympy.Expr) -> bool:
        return all(own in self.known or own in self.scalars for own in expression.free_symbols)

    def fits(self, expression: sympy.Expr) -> bool:
        """Nothing else could compute it, so it is taken to."""
        return True

    def learn_shape(self, example: torch.Tensor, value: Value) -> None:
        """Notes the symbols that are the sizes of a tensor that has been lowered."""
        for size, found in zip(example.shape, value.shape, strict=True):
            if isinstance(size, torch.SymInt) and not self.knows(size.node.expr):
                self.known[size.node.expr] = found

    def learn_number(self, example: Any, value: Value) -> None:
        """Notes the symbol of a number that is read from a tensor, as `item` does."""
        for symbol in example.node.expr.free_symbols - self.known.keys():
            if isinstance(example, torch.SymInt):
                self.known[symbol] = self._bound(value, symbol, example.node.shape_env)
            else:
                self.scalars[symbol] = value.to(torch.int64 if symbol.is_integer else torch.float64)

    def computed(self, expression: sympy.Expr) -> Value:
        """As a scalar of the graph: a bool, an int64 or a float64."""
        g = self._g
        if expression in self.scalars:
            return self.scalars[expression]
        if expression in self.known:
            return g.operand(self.known[expression], torch.int64)
        if expression in (sympy.true, sympy.false):
            return g.operand(bool(expression), torch.bool)
        if expression.is_Integer:
            return g.operand(int(expression), torch.int64)
        if expression.is_Number:
            return g.operand(float(expression), torch.float64)
        function = type(expression).__name__
        if function not in _FOLDS and function not in _MAPS:
            raise UnsupportedError(f"the number {expression}")
        args = [self.computed(arg) for arg in expression.args]
        if function in _MAPS:
            return _MAPS[function](*args)
        if any(arg.dtype.is_floating_point for arg in args):
            args = [arg.to(torch.float64) for arg in args]
        return reduce(_FOLDS[function], args)

    def _size(self, expression: sympy.Expr, shapes: Any) -> Dim:
        if expression in self.known:
            return self.known[expression]
        if quotient := _as_quotient(expression, shapes):
            dividend, divisor = (self._size(part, shapes) for part in quotient)
            return dividend // divisor
        return super()._size(expression, shapes)

    def _opaque(self, expression: sympy.Expr, shapes: Any) -> Dim:
        self.known[expression] = self._bound(self.computed(expression), expression, shapes)
        return self.known[expression]

    def _bound(self, value: Value, expression: sympy.Expr, shapes: Any) -> Dim:
        value = value.reshape().to(torch.int64)
        if shapes.bound_sympy(expression).lower >= 0:
            return self._g.bind_size(value)
        # opweld's symbols are never negative.
        return self._g.bind_size(value.max(0)) - self._g.bind_size((-value).max(0))


def _as_quotient(expression: sympy.Expr, shapes: Any) -> tuple[sympy.Expr, sympy.Expr] | None:
    """`int(1.5 * n)` as `3 * n // 2`, or `ceil(n / 2)` as `(n + 1) // 2`, which need no float."""
    rounding = type(expression).__name__
    if rounding not in ("TruncToInt", "FloorToInt", "CeilToInt"):
        return None
    factor, rest = expression.args[0].as_coeff_Mul()
    factor = sympy.Rational(factor)
    if type(rest).__name__ == "ToFloat" and factor.q <= _LARGEST_DENOMINATOR:
        dividend = factor.p * rest.args[0]
        divisor = sympy.Integer(factor.q)
    elif type(rest).__name__ == "IntTrueDiv" and factor == 1:
        dividend, divisor = rest.args
    else:
        return None
    if shapes.bound_sympy(dividend).lower < 0 or shapes.bound_sympy(divisor).lower < 1:
        return None
    return (dividend + divisor - 1 if rounding == "CeilToInt" else dividend), divisor

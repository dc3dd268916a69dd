"""The conditions on its inputs' sizes under which a program was traced.

Outside them the model might take another path, so a call has to check them. PyTorch keeps them as
Python's text, such as `L['x'].size()[0] % 2 == 0`. Each becomes a slack: a size that is negative
where the condition fails.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import reduce

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from ..._native import Size
from ..builder import Dim
from .program import input_axes
from .sizes import Sizes

# PyTorch traces as if each size were at least this, but lets a program run on sizes of 0 and 1.
TRACED_MINIMUM = 2

_ARITHMETIC: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda a, b: a - a // b * b,
}
_FUNCTIONS = {
    "min": Size.min,
    "max": Size.max,
    "torch.sym_min": Size.min,
    "torch.sym_max": Size.max,
}
# A comparison's slack, from how far its left side exceeds its right.
_SLACKS: dict[type, Callable[[Dim], Dim]] = {
    ast.GtE: lambda excess: excess,
    ast.Gt: lambda excess: excess - 1,
    ast.LtE: lambda excess: -excess,
    ast.Lt: lambda excess: -excess - 1,
    ast.Eq: lambda excess: Size.min(excess, -excess),
    ast.NotEq: lambda excess: Size.max(excess, -excess) - 1,
}


class _UncheckedError(Exception):
    """The condition is about floats, strides or data."""


def slacks(original: ExportedProgram, traced: ExportedProgram, sizes: Sizes) -> dict[str, Dim]:
    """By the text of each condition. `traced` is the functional form of `original`."""
    actual = {str(symbol): size for symbol, size in sizes.known.items()}
    actual |= _sizes_by_source(original, sizes)
    as_traced = {name: Size.max(size, TRACED_MINIMUM) for name, size in actual.items()}

    found = {}
    for condition in _conditions(original, traced):
        tree = ast.parse(condition, mode="eval").body
        try:
            slack = Size.max(_slack(tree, actual), _slack(tree, as_traced))
        except _UncheckedError:
            continue
        found[ast.unparse(_Respelling(actual).visit(tree))] = slack
    return found


def _conditions(original: ExportedProgram, traced: ExportedProgram) -> list[str]:
    """A saved program has only the first kind, and `torch._check` makes the last."""
    axes = input_axes(traced)
    if not axes:
        return []
    guards = [guard.expr for guard in axes[0].node.shape_env.guards]
    asserting = torch.ops.aten._assert_scalar.default
    for node in traced.graph.find_nodes(op="call_function", target=asserting):
        example = node.args[0].meta.get("val") if isinstance(node.args[0], fx.Node) else None
        if isinstance(example, torch.SymBool):
            guards.append(example.node.expr)
    return [*original._guards_code, *map(PythonPrinter().doprint, guards)]


def _sizes_by_source(program: ExportedProgram, sizes: Sizes) -> dict[str, Dim]:
    """By such texts as `L['x'].size()[0]`."""
    args, kwargs = program.example_inputs or ((), {})
    parameters = program.module_call_graph[0].signature.forward_arg_names or []
    leaves = pytree.tree_leaves_with_path(dict(zip(parameters, args, strict=False)) | kwargs)
    placeholders = program.graph.find_nodes(op="placeholder")
    found = {}
    # The user's inputs come last.
    for (path, _), node in zip(reversed(leaves), reversed(placeholders), strict=False):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            found[f"L{pytree.keystr(path)}.size()[{axis}]"] = sizes.size(size)
    return found


def _slack(tree: ast.expr, sizes: Mapping[str, Dim]) -> Dim:
    match tree:
        case ast.BoolOp(op, parts):
            combine = Size.min if isinstance(op, ast.And) else Size.max
            return reduce(combine, [_slack(part, sizes) for part in parts])
        case ast.Compare(left, [op], [right]) if type(op) in _SLACKS and not _is_of_layout(tree):
            return _SLACKS[type(op)](_size(left, sizes) - _size(right, sizes))
    raise _UncheckedError


def _is_of_layout(comparison: ast.Compare) -> bool:
    """Tracing asks `n != 1` and `h * w != h` to choose strides, which the graph does not have."""
    if not isinstance(comparison.ops[0], ast.NotEq):
        return False

    def is_symbolic(tree: ast.expr) -> bool:
        return any(isinstance(part, ast.Name) for part in ast.walk(tree))

    return ast.unparse(comparison.comparators[0]) == "1" or any(
        isinstance(part.op, ast.Mult) and is_symbolic(part.left) and is_symbolic(part.right)
        for part in ast.walk(comparison)
        if isinstance(part, ast.BinOp)
    )


def _size(tree: ast.expr, sizes: Mapping[str, Dim]) -> Dim:
    match tree:
        case ast.Constant(int(number)) if abs(number) < 2**62:
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand, sizes)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](_size(left, sizes), _size(right, sizes))
        case ast.Call(function, args) if ast.unparse(function) in _FUNCTIONS:
            return reduce(_FUNCTIONS[ast.unparse(function)], [_size(arg, sizes) for arg in args])
        case ast.Name() | ast.Subscript() if ast.unparse(tree) in sizes:
            return sizes[ast.unparse(tree)]
    raise _UncheckedError


class _Respelling(ast.NodeTransformer):
    """Puts the graph's names for sizes in place of PyTorch's."""

    def __init__(self, sizes: Mapping[str, Dim]) -> None:
        self._sizes = sizes

    def visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.Name | ast.Subscript) or ast.unparse(node) not in self._sizes:
            return self.generic_visit(node)
        size = self._sizes[ast.unparse(node)]
        return ast.Name(str(size) if isinstance(size, int) or size.symbol() else f"({size})")

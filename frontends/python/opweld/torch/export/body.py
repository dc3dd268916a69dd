"""Lowers all the ops of an exported graph, or of one of its branches or loops.

Under `torch.compile`, Python runs what a segment cannot. Here everything is one segment: control
flow becomes the IR's regions, and an op that has no lowering is an error.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..._native import Error, Size
from .. import fallback, inlining  # noqa: F401  (It lowers a module's call.)
from ..builder import Dim, Type, UnsupportedError, Value
from ..layout import is_dense, memory_order
from ..ops import LOWERINGS, Context
from ..segment import Segment
from ..symbols import SYMBOLIC
from .sizes import Sizes

aten = torch.ops.aten

# They give no value. `guards.py` turns those that are about the inputs' sizes into checks.
_ASSERTIONS = {
    aten._assert_async.default,
    aten._assert_async.msg,
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}
_NUMBERS = (*SYMBOLIC, bool, int, float)


class Standalone(Context):
    """It has no generator of PyTorch's to draw a seed from, so each call's number is its seed."""

    is_region = False

    def input(self, name: str, ty: Type) -> Value:
        if name != self.SEED:
            return super().input(name, ty)
        if self.is_region:
            raise UnsupportedError("random numbers in a branch or a loop")
        return self.add("call_number")


class Body(Segment):
    g: Standalone

    def __init__(self, module: fx.GraphModule, g: Standalone, sizes: Sizes) -> None:
        super().__init__("export", sizes, lambda _: None)
        self.g = g
        self._module = module
        self._sizes = sizes

    def give(self, placeholder: fx.Node, value: Value) -> None:
        """Says what a tensor or a number is."""
        example = placeholder.meta["val"]
        self._values[placeholder] = self._learnt(example, value)

    def run(self) -> list[Any]:
        """The graph's results, once its placeholders have been given."""
        for node in self._module.graph.nodes:
            if node.op == "call_function" and node.target not in _ASSERTIONS:
                self._add_or_refuse(node)
        (output,) = self._module.graph.find_nodes(op="output")
        results = output.args[0]
        return list(results) if isinstance(results, list | tuple) else [results]

    def tensor(self, arg: Any) -> Value:
        """A node or a number as a value of the graph."""
        value = self.value(arg) if isinstance(arg, fx.Node) else arg
        if isinstance(value, Value):
            return value
        if isinstance(value, bool):
            return self.g.operand(value, torch.bool)
        return self.g.operand(
            value, torch.int64 if isinstance(value, int | Size) else torch.float64
        )

    def _add_or_refuse(self, node: fx.Node) -> None:
        try:
            self._add(node)
        except _RefusedError:
            raise
        # A symbolic number where opweld needs a fixed one is a `TypeError`.
        except (UnsupportedError, Error, TypeError) as error:
            what = f"{node.target} ({error})" if str(error) else str(node.target)
            raise _RefusedError(
                f"opweld lacks {what}, which the program calls{fallback.place_of(node)}; write"
                " that step with other ops and export again, or use"
                ' `torch.compile(backend="opweld")`, which leaves such ops to PyTorch'
            ) from None

    def _add(self, node: fx.Node) -> None:
        self.g.graph.label(node.name)
        if node.target is torch.ops.higher_order.cond:
            self._values[node] = self._cond(*node.args)
        elif node.target is torch.ops.higher_order.while_loop:
            self._values[node] = self._while_loop(*node.args)
        elif node.target is aten._local_scalar_dense.default:
            self.give(node, self.tensor(node.args[0]).reshape())
        elif node.target is aten.as_strided.default:
            self._values[node] = self._as_strided(node)
        elif node.target is operator.getitem:
            if node.users:
                self.give(node, self._lower(node))
        elif not isinstance(node.meta.get("val"), _NUMBERS):
            self.give(node, self._lower(node))
        elif node.target in LOWERINGS or not self._is_known(node.meta["val"]):
            raise UnsupportedError("a number that depends on data")

    def _is_known(self, example: Any) -> bool:
        return not isinstance(example, SYMBOLIC) or self._sizes.knows(example.node.expr)

    def _learnt(self, example: Any, value: Any) -> Any:
        """The value as the lowerings take it, after noting the symbols that it brings."""
        if isinstance(example, torch.Tensor):
            self._sizes.learn_shape(example, value)
        elif isinstance(example, SYMBOLIC):
            self._sizes.learn_number(example, self.tensor(value))
            return self._number(example)
        return value

    def _number(self, example: Any) -> Dim | Value:
        if isinstance(example, torch.SymInt):
            return self._sizes.size(example)
        number = self._sizes.computed(example.node.expr)
        number = number.to(torch.bool if isinstance(example, torch.SymBool) else torch.float64)
        number.is_number = True
        return number

    def _given(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        return self._number(example) if isinstance(example, SYMBOLIC) else self._argument(example)

    def _example(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor) and not all(map(self._is_known, example.shape)):
            return None
        return example

    def _as_strided(self, node: fx.Node) -> Value:
        """A gather from the operand's elements, in the order that they had in PyTorch's memory."""
        base = node.args[0].meta["val"]
        view = node.meta["val"]
        if not is_dense(base):
            raise UnsupportedError("of a tensor with gaps between its elements")
        x = self.tensor(node.args[0]).permute(memory_order(base))
        size = self._sizes.size
        places = self.g.operand(size(view.storage_offset() - base.storage_offset()), torch.int64)
        for axis, (length, stride) in enumerate(zip(view.shape, view.stride(), strict=True)):
            places = places + (self.g.iota(size(length)) * size(stride)).along(axis, view.dim())
        # An unsigned place outside the operand fails the call, and does not count from its end.
        return x.reshape(x.count).op("gather", places.to(torch.uint64))

    def _nested(self, name: str) -> tuple[Standalone, Sizes]:
        g = Standalone(name)
        g.graph = self.g.graph.nested(name)
        g.device = self.g.device
        g.is_region = True
        return g, Sizes(g, self._sizes)

    def _call(
        self, graph: fx.Node, g: Standalone, sizes: Sizes, args: Sequence[Value]
    ) -> list[Value]:
        """Adds to `g` the ops of the graph that a `get_attr` node names."""
        module = getattr(self._module, graph.target)
        body = Body(module, g, Sizes(g, sizes))
        for placeholder, arg in zip(module.graph.find_nodes(op="placeholder"), args, strict=True):
            body.give(placeholder, arg)
        return [body.tensor(result) for result in body.run()]

    def _cond(self, condition: Any, then: fx.Node, otherwise: fx.Node, args: Any) -> list[Value]:
        chooser = self.tensor(condition).reshape().to(torch.bool)
        operands = [self.tensor(arg) for arg in args]
        branches = []
        for name, graph in (("then", then), ("else", otherwise)):
            g, sizes = self._nested(name)
            results = self._call(graph, g, sizes, _inputs(g, operands))
            branches.append(g.region(results, operands))
        return [Value(self.g, typed) for typed in self.g.graph.add_if(chooser.index, *branches)]

    def _while_loop(self, goes_on: fx.Node, step: fx.Node, initial: Any, fixed: Any) -> list[Value]:
        """The IR's loop carries its condition, so that is computed before it and in each trip."""

        def condition(g: Standalone, sizes: Sizes, args: Sequence[Value]) -> Value:
            return self._call(goes_on, g, sizes, args)[0].reshape().to(torch.bool)

        args = [self.tensor(arg) for arg in (*initial, *fixed)]
        operands = [condition(self.g, self._sizes, args), *args]
        g, sizes = self._nested("body")
        g.input("trip", Type(torch.int64, ()))
        _, *inner = _inputs(g, operands)
        carried = self._call(step, g, sizes, inner)
        results = [condition(g, sizes, [*carried, *inner[len(carried) :]]), *carried]
        made = self.g.graph.add_loop(g.region(results, operands), None, len(results), True)
        return [Value(self.g, typed) for typed in made[1:]]


class _RefusedError(Error):
    """It already names the op, however deep in regions that is."""


def _inputs(g: Context, operands: Sequence[Value]) -> list[Value]:
    return [g.input(f"x{number}", Type(x.dtype, x.shape)) for number, x in enumerate(operands)]

"""Turns an ATen graph into one that calls compiled segments, and PyTorch for whatever is left.

Views belong to neither side. Each makes them from their base when it needs them, so that none is
copied and every result aliases what it does in PyTorch.
"""

import operator
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from .._native import Error
from . import collectives, control, fallback, layout, release
from .builder import UnsupportedError, inverse
from .inlining import stays_a_call
from .layout import memory_order
from .ops import LOWERINGS
from .runner import Runner, Settings, serves
from .segment import Segment, is_sized_by_data, is_view
from .symbols import SYMBOLIC, Symbols

aten = torch.ops.aten

_SIZE_QUERIES = {
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
}
_ASSERTIONS = {aten._assert_async.default, aten._assert_async.msg}
# They compute no tensor, so it is no fallback that PyTorch runs them.
_CHORES = {
    operator.getitem,
    aten._assert_scalar.default,
    aten._local_scalar_dense.default,
    aten.copy_.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    *_ASSERTIONS,
    *_SIZE_QUERIES,
}


def translate(
    module: fx.GraphModule, settings: Settings, frozen: Mapping[fx.Node, torch.Tensor]
) -> Callable[..., Any]:
    """`frozen` has the values of the placeholders that are to be constants."""
    with _disable_current_modes():
        graph = _Translator(module, settings, frozen).run(cuts=set())
        forward: Callable[..., Any] = fx.GraphModule(module, graph).forward
    return forward


def translate_backward(module: fx.GraphModule, settings: Settings) -> Callable[[list[Any]], Any]:
    """It takes its inputs in a list, and lets go of each once it is done with it."""
    with _disable_current_modes():
        graph = _Translator(module, settings, {}).run(release.cuts(module.graph))
        release.take_a_list(graph)
        forward: Callable[..., Any] = fx.GraphModule(module, graph).forward
    return forward


def is_updated(tensor: fx.Node) -> bool:
    return any(_writes(user) and user.args[0] is tensor for user in tensor.users)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _shows_layout(tensor: fx.Node) -> bool:
    """Whether the caller or one of PyTorch's ops gets the tensor, and so may see its strides."""

    def sees(user: fx.Node) -> bool:
        if is_view(user):
            return _shows_layout(user)
        return user.target is not aten.copy_.default and user.target not in LOWERINGS

    return any(map(sees, tensor.users))


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def _device(node: fx.Node) -> torch.device | None:
    """That of the node's first result."""
    example = node.meta.get("val")
    examples = example if isinstance(example, list | tuple) else [example]
    return next((x.device for x in examples if isinstance(x, torch.Tensor)), None)


class _Translator:
    def __init__(
        self, module: fx.GraphModule, settings: Settings, frozen: Mapping[fx.Node, torch.Tensor]
    ) -> None:
        self.module, self.settings, self.frozen = module, settings, frozen
        self.graph = fx.Graph()
        self.symbols = Symbols(module.graph, self.graph)
        # What each old node is in the new graph.
        self.new: dict[fx.Node, Any] = {}
        self.segment = Segment("torch", self.symbols, self.constant)
        # They wait for the end of the segment, so that they do not cut it.
        self.assertions: list[fx.Node] = []

    @cached_property
    def made_row_major(self) -> set[fx.Node]:
        return layout.made_row_major(self.module.graph)

    def run(self, cuts: set[fx.Node]) -> fx.Graph:
        """Each of `cuts` starts a segment."""
        for node in self.module.graph.nodes:
            if node in cuts or (self.assertions and _writes(node)):
                self.flush()
            if node.op == "output":
                self.flush()
                self.copy(node)
            elif node.op != "call_function":
                self.copy(node)
            elif node.target is aten._assert_tensor_metadata.default or self.is_lazy(node):
                pass
            elif node.target in _ASSERTIONS:
                self.assertions.append(node)
            elif not self.lower(node):
                must_wait = self.segment.updates or self.assertions or _writes(node)
                overlaps = collectives.can_overlap(node, self.segment.computed)
                if must_wait or overlaps or self.needs_segment(node):
                    self.flush()
                self.copy(node)
            elif is_sized_by_data(node):
                # Python reads the size off the result, for the segments that follow.
                self.flush()
        return self.graph

    def constant(self, node: fx.Node) -> torch.Tensor | None:
        if node.op == "get_attr" and all(
            user.target is aten.lift_fresh_copy.default for user in node.users
        ):
            return operator.attrgetter(node.target)(self.module)
        return self.frozen.get(node)

    def is_lazy(self, node: fx.Node) -> bool:
        """Whether the node is made only where it is needed: a view, or arithmetic on sizes."""
        if not _is_number(node):
            return is_view(node)
        if node.target in _SIZE_QUERIES:
            example = node.meta["val"]
            return isinstance(example, int) or self.symbols.knows(example.node.expr)
        return all(map(_is_number, node.all_input_nodes))

    def lower(self, node: fx.Node) -> bool:
        """False if PyTorch is to run the node."""
        target, device = node.target, _device(node)
        if device and self.segment.device not in (None, device) and target is not operator.getitem:
            self.flush()
        segment = self.segment
        segment.device = segment.device or device
        try:
            if target is aten.copy_.default:
                return self.lower_update(node)
            if target is operator.getitem and node.args[0] in segment.computed:
                segment.add(node)
                return True
            if target in control.OPS:
                self.lower_control(node)
                return True
            if target in _CHORES or getattr(target, "is_view", False) or stays_a_call(node):
                return False
            if collectives.is_collective(node):
                return False
            segment.add(node)
        # A symbolic number where opweld needs a fixed one is a `TypeError`.
        except (UnsupportedError, Error, TypeError) as error:
            fallback.report(self.settings, str(target), str(error), fallback.place_of(node))
            return False
        return True

    def lower_control(self, node: fx.Node) -> None:
        """Each of its graphs is translated apart, and Python chooses among them."""
        self.flush()
        graphs = [arg for arg in node.all_input_nodes if control.is_graph(self.module, arg)]
        modules = [getattr(self.module, graph.target) for graph in graphs]
        functions = [translate(module, self.settings, {}) for module in modules]
        operands = fx.node.map_arg([arg for arg in node.args if arg not in graphs], self.python)
        function = control.OPS[node.target](*functions)
        self.new[node] = self.graph.call_function(function, tuple(operands))

    def lower_update(self, node: fx.Node) -> bool:
        tensor, source = node.args[:2]
        example = tensor.meta["val"]
        shared = any(user.op != "output" for user in node.users)
        if (
            tensor.op != "placeholder"
            or shared
            or not serves(example)
            or not layout.is_dense(example)
        ):
            return False
        self.segment.update(tensor, source)
        self.new[node] = self.new[tensor]
        return True

    def needs_segment(self, node: fx.Node) -> bool:
        return any(
            arg in self.segment.computed or (is_view(arg) and self.needs_segment(arg))
            for arg in node.all_input_nodes
        )

    def escapes(self, node: fx.Node) -> bool:
        """Whether something outside the segment may read the node."""

        def reads(user: fx.Node) -> bool:
            if is_view(user):
                return self.escapes(user)
            is_done = user in self.segment.computed or user in self.new or self.is_lazy(user)
            return not is_done and user.target is not aten._assert_tensor_metadata.default

        return any(map(reads, node.users))

    def python(self, node: fx.Node) -> Any:
        if node in self.new:
            return self.new[node]
        if node.target not in _SIZE_QUERIES:
            return self.copy(node)
        return self.symbols.evaluate(node.meta["val"])

    def copy(self, node: fx.Node) -> fx.Node:
        new = self.new[node] = self.graph.node_copy(node, self.python)
        self.symbols.learn(new, node.meta.get("val"))
        return new

    def flush(self) -> None:
        self.end_segment()
        for node in self.assertions:
            self.copy(node)
        self.assertions.clear()

    def end_segment(self) -> None:
        """Compiles the segment, adds its call to the graph, and starts the next."""
        segment = self.segment
        results = [node for node in segment.computed if self.escapes(node)]
        self.segment = Segment("torch", self.symbols, self.constant)
        values = [*segment.updates.items(), *((node, segment.value(node)) for node in results)]
        if not values:
            return
        stored = [value.permute(memory_order(node.meta["val"])) for node, value in values]
        graph = segment.g.finish(stored)
        runner = Runner(graph, segment.device, self.settings, self.symbols.hints(graph.symbols()))

        inputs = tuple(self.input(segment, name) for name in runner.inputs)
        into = tuple(self.destination(tensor) for tensor in segment.updates)
        outputs = self.graph.call_function(runner.as_function(), (inputs, into))
        for position, node in enumerate(results, len(into)):
            output = self.graph.call_function(operator.getitem, (outputs, position))
            self.new[node] = self.laid_out(output, node)

    def laid_out(self, output: fx.Node, node: fx.Node) -> fx.Node:
        """A segment's output, with the order of axes, strides and offset of PyTorch's result."""
        call = self.graph.call_function
        example = node.meta["val"]
        order = memory_order(example)
        if order != sorted(order):
            output = call(layout.permute_in_place, (output, inverse(order)))
        if is_sized_by_data(node):
            self.symbols.learn(output, example)
        starts_storage = statically_known_true(example.storage_offset() == 0)
        if not _shows_layout(node) or (starts_storage and layout.has_dense_strides(example)):
            return output
        if order == sorted(order) and node in self.made_row_major:
            return output
        strides = [self.symbols.evaluate(stride) for stride in example.stride()]
        if starts_storage and layout.is_dense(example):
            return call(layout.relabel_strides, (output, strides))
        offset = self.symbols.evaluate(example.storage_offset())
        return call(layout.spread, (output, strides, offset))

    def input(self, segment: Segment, name: str) -> fx.Node:
        call, device = self.graph.call_function, segment.device
        if name == segment.g.SEED:
            return call(_draw_seed, (device,))
        if name in segment.g.scalars:
            node, dtype, wraps = segment.g.scalars[name]
            return call(_scalar, (self.python(node), dtype, wraps, device))
        if name not in segment.inputs:
            return call(_empty_rows, (self.symbols.compute(self.symbols.meanings[name]), device))
        node = segment.inputs[name]
        tensor = self.as_stored(node)
        return tensor if _device(node) == device else self.graph.call_method("to", (tensor, device))

    def destination(self, tensor: fx.Node) -> fx.Node:
        """An input that is updated, as the output that the segment writes."""
        stored = self.as_stored(tensor)
        if layout.has_dense_strides(tensor.meta["val"]):
            return stored
        return self.graph.call_function(layout.row_major, (stored,))

    def as_stored(self, node: fx.Node) -> fx.Node:
        tensor, order = self.python(node), memory_order(node.meta["val"])
        return (
            tensor if order == sorted(order) else self.graph.call_method("permute", (tensor, order))
        )


def _draw_seed(device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device).random_()


def _empty_rows(count: int, device: torch.device) -> torch.Tensor:
    """A tensor that carries a size and nothing else."""
    return torch.empty((count, 0), dtype=torch.uint8, device=device)


def _scalar(number: float, dtype: torch.dtype, wraps: bool, device: torch.device) -> torch.Tensor:
    if wraps and 2**63 <= number < 2**64:
        number -= 2**64
    return torch.scalar_tensor(number, dtype=dtype, device=device)

"""Turns an ATen graph into one that calls compiled segments, and PyTorch for whatever is left.

Views belong to neither side. Each makes them from their base when it needs them, so that none is
copied and every result aliases what it does in PyTorch.
"""

import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from .._native import Error
from .builder import UnsupportedError, inverse
from .runner import Runner, Settings, serves
from .segment import Segment, is_view
from .symbols import SYMBOLIC, Symbols, memory_order

aten = torch.ops.aten

_SIZE_QUERIES = {
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
}
# They compute no tensor, so it is no fallback that PyTorch runs them.
_CHORES = {
    operator.getitem,
    aten._assert_async.default,
    aten._assert_async.msg,
    aten._assert_scalar.default,
    aten._local_scalar_dense.default,
    aten.copy_.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    *_SIZE_QUERIES,
}
_warned: set[str] = set()


def translate(
    module: fx.GraphModule, settings: Settings, frozen: Mapping[fx.Node, torch.Tensor]
) -> Callable[..., Any]:
    """`frozen` has the values of the placeholders that are to be constants."""
    with _disable_current_modes():
        forward: Callable[..., Any] = _Translator(module, settings, frozen).run().forward
    return forward


def is_updated(tensor: fx.Node) -> bool:
    return any(_writes(user) and user.args[0] is tensor for user in tensor.users)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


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
        self.symbols = Symbols(self.graph)
        # What each old node is in the new graph.
        self.new: dict[fx.Node, Any] = {}
        self.segment = Segment("torch", self.symbols, self.constant)

    def run(self) -> fx.GraphModule:
        for node in self.module.graph.nodes:
            if node.op == "output":
                self.flush()
                self.copy(node)
            elif node.op != "call_function":
                self.copy(node)
            elif node.target is aten._assert_tensor_metadata.default or self.is_lazy(node):
                pass
            elif not self.lower(node):
                if self.segment.updates or _writes(node) or self.needs_segment(node):
                    self.flush()
                self.copy(node)
        return fx.GraphModule(self.module, self.graph)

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
            if target in _CHORES or getattr(target, "is_view", False):
                return False
            segment.add(node)
        # A symbolic number where opweld needs a fixed one is a `TypeError`.
        except (UnsupportedError, Error, TypeError) as error:
            self.report(f"{target} ({error})" if str(error) else str(target), str(target))
            return False
        return True

    def lower_update(self, node: fx.Node) -> bool:
        tensor, source = node.args[:2]
        example = tensor.meta["val"]
        shared = any(user.op != "output" for user in node.users)
        if tensor.op != "placeholder" or shared or not serves(example) or not _is_dense(example):
            return False
        self.segment.update(tensor, source)
        self.new[node] = self.new[tensor]
        return True

    def report(self, what: str, op: str) -> None:
        if not self.settings.fallback:
            raise Error(f'opweld lacks {what}; to run it in PyTorch, leave out "fallback": False')
        if op not in _warned:
            _warned.add(op)
            warnings.warn(f"opweld lacks {what}, so PyTorch runs it", stacklevel=1)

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
        example = node.meta["val"]
        return example if isinstance(example, int) else self.symbols.compute(example.node.expr)

    def copy(self, node: fx.Node) -> fx.Node:
        new = self.new[node] = self.graph.node_copy(node, self.python)
        self.symbols.learn(new, node.meta.get("val"))
        return new

    def flush(self) -> None:
        """Compiles the segment, adds its call to the graph, and starts the next."""
        segment = self.segment
        results = [node for node in segment.computed if self.escapes(node)]
        self.segment = Segment("torch", self.symbols, self.constant)
        values = [*segment.updates.items(), *((node, segment.value(node)) for node in results)]
        if not values:
            return
        stored = [value.permute(memory_order(node.meta["val"])) for node, value in values]
        runner = Runner(segment.g.finish(stored), segment.device, self.settings)

        inputs = tuple(self.input(segment, name) for name in runner.inputs)
        into = [self.as_stored(tensor) for tensor in segment.updates]

        def compiled(*inputs: torch.Tensor, into: list[torch.Tensor]) -> Any:
            return runner(*inputs, into=into)

        outputs = self.graph.call_function(compiled, inputs, {"into": into})
        for position, node in enumerate(results, len(into)):
            output = self.graph.call_function(operator.getitem, (outputs, position))
            order = memory_order(node.meta["val"])
            if order != sorted(order):
                output = self.graph.call_function(_permute_in_place, (output, inverse(order)))
            self.new[node] = output

    def input(self, segment: Segment, name: str) -> fx.Node:
        call, device = self.graph.call_function, segment.device
        if name == segment.g.SEED:
            return call(_draw_seed, (device,))
        if name not in segment.inputs:
            return call(_empty_rows, (self.symbols.compute(self.symbols.meanings[name]), device))
        node = segment.inputs[name]
        if _is_number(node):
            return call(_scalar, (self.python(node), device))
        tensor = self.as_stored(node)
        return tensor if _device(node) == device else self.graph.call_method("to", (tensor, device))

    def as_stored(self, node: fx.Node) -> fx.Node:
        tensor, order = self.python(node), memory_order(node.meta["val"])
        return (
            tensor if order == sorted(order) else self.graph.call_method("permute", (tensor, order))
        )


def _is_dense(example: torch.Tensor) -> bool:
    stride = 1
    for axis in reversed(memory_order(example)):
        size = example.size(axis)
        if not statically_known_true((size == 1) | (example.stride(axis) == stride)):
            return False
        stride = stride * size
    return True


def _draw_seed(device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device).random_()


def _empty_rows(count: int, device: torch.device) -> torch.Tensor:
    """A tensor that carries a size and nothing else."""
    return torch.empty((count, 0), dtype=torch.uint8, device=device)


def _scalar(number: float, device: torch.device) -> torch.Tensor:
    dtype = {bool: torch.bool, int: torch.int64}.get(type(number), torch.float64)
    return torch.scalar_tensor(number, dtype=dtype, device=device)


def _permute_in_place(tensor: torch.Tensor, perm: list[int]) -> torch.Tensor:
    """A view would do, but autograd does not let the caller write to one that is a result."""
    view = tensor.permute(perm)
    return tensor.as_strided_(view.shape, view.stride())

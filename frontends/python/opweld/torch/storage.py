"""Finds where a graph depends on the part of a storage that lies outside a tensor.

AOTAutograd replaces an update in place by a new, dense tensor. That loses the old one's offset, its
gaps and what lay around it, all of which `as_strided` can see. Such a graph or call runs in eager.
"""

from collections import Counter

import torch
from torch import fx

from .layout import is_dense

_READ_STORAGE = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "resize_"}
# Their results have a copy of the whole storage of their first operand.
_COPY_STORAGE = {"diagonal_scatter", "select_scatter", "slice_scatter"}


def _op(node: fx.Node) -> str:
    """What a node of Dynamo's graph calls, be that a method, a function or an ATen overload."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name: str = getattr(node.target, "__name__", str(node.target))
    return name.partition(".")[0]


def updates_a_tensor_with_gaps(graph: fx.Graph) -> bool:
    """Whether Dynamo's graph updates one that it made itself, as `empty_strided` can."""
    examples = {node: node.meta.get("example_value") for node in graph.nodes}
    inputs = [examples[node] for node in graph.find_nodes(op="placeholder")]
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    # `copy_` is the one update whose replacement keeps the strides.
    copies = Counter(id(x) for node, x in examples.items() if _op(node) == "copy_")
    for x in examples.values():
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
            continue
        if x._is_view() or x.is_inference() or x._version <= copies[id(x)] or is_dense(x):
            continue
        if not any(torch._C._is_alias_of(x, given) for given in tensors):
            return True
    return False


def inputs_read_around(graph: fx.Graph, updated: set[int]) -> set[int]:
    """The positions of the inputs that must fill their storage for the graph to be right."""
    ops = set(map(_op, graph.nodes))
    if not ops & _READ_STORAGE:
        return set()
    if ops & _COPY_STORAGE:
        return set(range(len(graph.find_nodes(op="placeholder"))))
    return updated


def fills_storage(x: torch.Tensor) -> bool:
    return bool(x.nbytes == x.untyped_storage().nbytes())

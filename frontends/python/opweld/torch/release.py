"""Lets a backward pass free what was saved as it goes, as eager's does.

A segment holds all its inputs, and all its outputs, until it ends. So a long backward pass is
cut into a few, and its caller's list of inputs is emptied.
"""

import operator
from collections import Counter

import torch
from torch import fx

from .policies import is_product

# Nothing is fused across a cut, and equal layers in two segments are compiled twice.
_MOST_SEGMENTS = 8
_LEAST_FREED_BYTES = 16 << 20


def _bytes(node: fx.Node) -> int:
    """In the call that was traced."""
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor):
        return 0
    count = x.numel()
    return int(x.element_size() * (count if isinstance(count, int) else count.node.hint or 0))


def cuts(backward: fx.Graph) -> set[fx.Node]:
    """The nodes that are to start a segment: products, whose operands are stored anyway."""
    freed_by: Counter[fx.Node] = Counter()
    for node in backward.find_nodes(op="placeholder"):
        # The caller holds its own inputs and the parameters.
        if node.users and not node.name.startswith("primals"):
            freed_by[max(node.users)] += _bytes(node)
    enough = max(_LEAST_FREED_BYTES, freed_by.total() // _MOST_SEGMENTS)
    gradients = set(backward.find_nodes(op="output")[0].all_input_nodes)

    found = set()
    freed = 0
    to_allocate = sum(map(_bytes, gradients))
    for node in backward.nodes:
        # Freeing lowers the peak only if later gradients can take that memory.
        if is_product(node) and freed >= enough and to_allocate >= _LEAST_FREED_BYTES:
            found.add(node)
            freed = 0
        freed += freed_by[node]
        if node in gradients:
            to_allocate -= _bytes(node)
    return found


def take_a_list(graph: fx.Graph) -> None:
    """The graph then empties its list of inputs, and FX drops each after its last use."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(iter(graph.nodes))):
        args = graph.placeholder("args")
        for position, node in enumerate(inputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (args, position)))
        graph.call_method("clear", (args,))
    for node in inputs:
        graph.erase_node(node)

"""Lets a backward pass free what was saved as it goes, as eager's does.

A segment holds all its inputs, and all its outputs, until it ends. So a long backward pass is cut into
a few, and its caller's list of inputs is emptied.
"""

import operator

import torch
from torch import fx

from .policies import is_product

# Nothing is fused across a cut, and equal layers in two segments are compiled twice.
_MOST_SEGMENTS = 8
_LEAST_FREED_BYTES = 16 << 20


def _bytes(node: fx.Node) -> int:
    """In the call that was traced."""
    x = node.meta.get("val")
    # The caller holds its own inputs and the parameters.
    if not isinstance(x, torch.Tensor) or node.name.startswith("primals"):
        return 0
    count = x.numel()
    return x.element_size() * (count if isinstance(count, int) else count.node.hint or 0)


def cuts(backward: fx.Graph) -> set[fx.Node]:
    """The nodes that are to start a segment. They are products, whose operands are stored anyway."""
    saved = backward.find_nodes(op="placeholder")
    freed_by: dict[fx.Node, int] = {}
    for node in filter(lambda node: node.users, saved):
        last = max(node.users)
        freed_by[last] = freed_by.get(last, 0) + _bytes(node)
    enough = max(_LEAST_FREED_BYTES, sum(freed_by.values()) // _MOST_SEGMENTS)

    found = set()
    freed = 0
    for node in backward.nodes:
        if freed >= enough and is_product(node):
            found.add(node)
            freed = 0
        freed += freed_by.get(node, 0)
    return found


def take_a_list(graph: fx.Graph) -> None:
    """Makes the graph take its inputs in a list, which it empties. FX drops each after its last use."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(iter(graph.nodes))):
        args = graph.placeholder("args")
        for position, node in enumerate(inputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (args, position)))
        graph.call_method("clear", (args,))
    for node in inputs:
        graph.erase_node(node)

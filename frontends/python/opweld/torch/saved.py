"""Chooses the layout of the images that a forward pass saves for its backward pass.

Nothing else sees them, so they need not have eager's strides. Convolutions and their gradients are
fastest with the channels last, and would otherwise transpose each of them twice.
"""

from typing import Any

import torch
from torch import fx

from .builder import inverse
from .segment import is_view

aten = torch.ops.aten

# With fewer, a vector along the channels is mostly empty.
_LEAST_CHANNELS = 16


def _key(x: torch.Tensor) -> tuple[str, ...]:
    """Symbolic sizes cannot be hashed."""
    return tuple(map(str, x.shape))


def _image_shapes(forward: fx.Graph) -> set[tuple[str, ...]]:
    convolutions = forward.find_nodes(op="call_function", target=aten.convolution.default)
    images = [node.meta["val"] for own in convolutions for node in (own, own.args[0])]
    wide = [x for x in images if isinstance(x.shape[1], int) and x.shape[1] >= _LEAST_CHANNELS]
    return set(map(_key, wide))


def _call(graph: fx.Graph, op: Any, x: fx.Node, *args: Any, **named: Any) -> fx.Node:
    with graph.inserting_after(x):
        node = graph.call_function(op, (x, *args), named)
    with x.meta["val"].fake_mode:
        node.meta["val"] = op(x.meta["val"], *args, **named)
    return node


def _permuted(x: fx.Node, order: list[int]) -> fx.Node:
    view = _call(x.graph, aten.permute.default, x, order)
    return _call(x.graph, aten.clone.default, view, memory_format=torch.contiguous_format)


def keep_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """`forward` gives so many `results`, and then what it saves."""
    shapes = _image_shapes(forward.graph)
    output = forward.graph.find_nodes(op="output")[0]
    values = list(output.args[0])
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for position, node in enumerate(values[results:], results):
        x = node.meta.get("val")
        is_own = node.op == "call_function" and not is_view(node) and values.count(node) == 1
        if not (is_own and isinstance(x, torch.Tensor) and _key(x) in shapes):
            continue
        if not x.is_contiguous() or node.name not in placeholders:
            continue
        order = [0, *range(2, x.dim()), 1]
        values[position] = _permuted(node, order)

        given = placeholders[node.name]
        users = list(given.users)
        given.meta["val"] = values[position].meta["val"]
        restored = _permuted(given, inverse(order))
        for user in users:
            user.replace_input_with(given, restored)
        # It goes just before its first use, since the placeholders have to come first.
        first = min(users, default=backward.graph.find_nodes(op="output")[0])
        first.prepend(restored.args[0])
        first.prepend(restored)
    output.args = (type(output.args[0])(values),)
    forward.recompile()
    backward.recompile()

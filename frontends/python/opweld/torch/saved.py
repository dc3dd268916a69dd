"""Chooses the layout of the images that a forward pass saves for its backward pass.

Nothing else sees them, so they need not have eager's strides. Convolutions and their gradients are
fastest with the channels last, and would otherwise transpose each of them twice.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from .builder import channels_last, inverse
from .layout import is_dense, memory_order
from .segment import is_view

aten = torch.ops.aten

# With fewer, a vector along the channels is mostly empty.
_LEAST_CHANNELS = 16


def _key(shape: Iterable[Any]) -> tuple[str, ...]:
    """Symbolic sizes cannot be hashed."""
    return tuple(map(str, shape))


def _image_shapes(forward: fx.Graph) -> set[tuple[str, ...]]:
    convolutions = forward.find_nodes(op="call_function", target=aten.convolution.default)
    images = [node.meta["val"] for own in convolutions for node in (own, own.args[0])]
    wide = [x for x in images if isinstance(x.shape[1], int) and x.shape[1] >= _LEAST_CHANNELS]
    return {_key(x.shape) for x in wide}


def _call(op: Any, x: fx.Node, *args: Any, **named: Any) -> fx.Node:
    node = x.graph.call_function(op, (x, *args), named)
    with x.meta["val"].fake_mode:
        node.meta["val"] = op(x.meta["val"], *args, **named)
    return node


def _copied_in(order: list[int], x: fx.Node) -> fx.Node:
    view = _call(aten.permute.default, x, order)
    return _call(aten.clone.default, view, memory_format=torch.contiguous_format)


def _base(node: fx.Node) -> fx.Node:
    return _base(node.args[0]) if is_view(node) else node


def keep_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """`forward` gives so many `results`, and then what it saves."""
    shapes = _image_shapes(forward.graph)
    output = forward.graph.find_nodes(op="output")[0]
    values = list(output.args[0])
    bases = Counter(_base(node) for node in values if isinstance(node, fx.Node))
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for position, node in enumerate(values[results:], results):
        x, given = node.meta.get("val"), placeholders.get(node.name)
        # What is kept in any case is not worth a copy.
        is_own = _base(node).op == "call_function" and bases[_base(node)] == 1
        if not (is_own and given and given.users and isinstance(x, torch.Tensor) and is_dense(x)):
            continue
        order = memory_order(x)
        if _key(x.shape[axis] for axis in order) not in shapes:
            continue
        moved = channels_last(x.dim())
        with forward.graph.inserting_before(output):
            values[position] = _copied_in([order[axis] for axis in moved], node)

        users = list(given.users)
        given.meta["val"] = values[position].meta["val"]
        # The copy costs nothing, unless one of PyTorch's own ops is to see its strides.
        with backward.graph.inserting_before(min(users)):
            restored = _call(
                aten.permute.default, _copied_in(inverse(moved), given), inverse(order)
            )
        for user in users:
            user.replace_input_with(given, restored)
    output.args = (type(output.args[0])(values),)
    forward.recompile()
    backward.recompile()

"""Tells PyTorch's partitioner what a backward pass may compute again.

It saves the fewest bytes that it can, and takes every elementwise op to be free. The cost
model rules out those that take longer than reading their results back.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .. import _native
from .builder import Type, UnsupportedError
from .ops import LOWERINGS, Context, operands
from .runner import serves, target_of

# An elementwise op's verdict is the same at any size, so each is priced at this one.
_SHAPE = (1 << 20,)


def _is_worth_saving(node: fx.Node, result: torch.Tensor) -> bool:
    g = Context("recomputed")

    def argument(name: str, arg: Any) -> Any:
        if not isinstance(arg, fx.Node):
            return arg
        example = arg.meta["val"]
        if not (isinstance(example, torch.Tensor) and serves(example)):
            raise UnsupportedError("an operand that is no plain tensor")
        return g.input(name, Type(example.dtype, _SHAPE))

    g.results = [Type(result.dtype, _SHAPE)]
    y = LOWERINGS[node.target](g, *(argument(*named) for named in operands(node).items()))
    return _native.is_worth_saving(g.finish([y.to(result.dtype)]), target_of(result.device) or "")


def forbid_dear_ops(joint: fx.Graph) -> None:
    """What a checkpoint has marked stays as it is."""
    for node in joint.nodes:
        result = node.meta.get("val")
        is_open = (
            node.target in LOWERINGS
            and torch.Tag.pointwise in node.target.tags
            and node.meta.get("partitioner_tag") != "is_backward"
            and "recompute" not in node.meta
            and isinstance(result, torch.Tensor)
            and serves(result)
        )
        # The translator will report an op that cannot be lowered.
        with suppress(UnsupportedError, _native.Error):
            if is_open and _is_worth_saving(node, result):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def skip_detaching(joint: fx.Graph) -> None:
    """Autograd detaches each result that it saves, and nothing is recomputed past that."""
    for node in joint.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        if all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            joint.erase_node(node)

"""The ops of `torch.distributed`, which PyTorch runs between two segments. That is no fallback.

Only opweld's ops are ever put off, until their segment ends. So the collectives keep their order,
which every process must agree on, and nothing reads a result before its wait.
"""

from collections.abc import Collection

from torch import fx

_NAMESPACES = {
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
    "c10d",
    "c10d_functional",
    "device_mesh",
    "fsdp",
    "symm_mem",
}


def is_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) in _NAMESPACES


def can_overlap(node: fx.Node, pending: Collection[fx.Node]) -> bool:
    """Whether it is a wait, and some of the `pending` ops were meant to run while data travel."""
    if not is_collective(node) or node.target._opname != "wait_tensor":
        return False
    return any(own > node.args[0] for own in pending)

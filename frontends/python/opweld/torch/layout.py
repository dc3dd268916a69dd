"""Where PyTorch keeps a tensor's elements: its strides, and its offset in its storage.

opweld's kernels read and write dense, row-major memory. So a tensor is passed with its axes in
their order in memory, and a result is given PyTorch's strides afterwards.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


def memory_order(example: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory. It adds no guard, and those of size 1 stay put."""

    def typical(number: int | torch.SymInt) -> int:
        if isinstance(number, int):
            return number
        expression = number.node.expr
        hint = number.node.hint
        return int(
            expression.subs(dict.fromkeys(expression.free_symbols, 8)) if hint is None else hint
        )

    strides = [typical(stride) for stride in example.stride()]
    moving = [
        axis for axis, size in enumerate(example.shape) if typical(size) > 1 and strides[axis]
    ]
    moved = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(moved) if axis in moving else axis for axis in range(example.dim())]


def dense_strides(example: torch.Tensor) -> list[Any]:
    """The strides of a tensor with the example's sizes and order of axes, and no gaps."""
    strides: list[Any] = [1] * example.dim()
    stride = 1
    for axis in reversed(memory_order(example)):
        strides[axis] = stride
        stride = stride * example.size(axis)
    return strides


def is_dense(example: torch.Tensor) -> bool:
    """Whether its elements have no gaps between them, and share no memory."""
    axes = zip(example.shape, example.stride(), dense_strides(example), strict=True)
    return all(
        statically_known_true(size == 1) or statically_known_true(stride == dense)
        for size, stride, dense in axes
    )


def has_dense_strides(example: torch.Tensor) -> bool:
    """Stricter than `is_dense`: the strides that never step, on axes of size 1, count too."""
    axes = zip(example.stride(), dense_strides(example), strict=True)
    return all(statically_known_true(stride == dense) for stride, dense in axes)


def made_row_major(graph: fx.Graph) -> set[fx.Node]:
    """The pointwise ops whose results have row-major strides in eager, on axes of size 1 too.

    Operands such as a channels-last [n, c, 1, 1] are contiguous in several formats at once. Tracing
    then keeps their strides, but eager's TensorIterator takes the first format that fits.
    """
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            continue
        operands = node.all_input_nodes
        follows = bool(operands) and all(operand in found for operand in operands)
        if follows or _takes_contiguous_path(node):
            found.add(node)
    return found


def _takes_contiguous_path(node: fx.Node) -> bool:
    """Whether all its tensors are contiguous and of one shape. A number in place of one is not."""
    result = node.meta.get("val")
    if node.target is torch.ops.aten.clone.default or not isinstance(result, torch.Tensor):
        return False
    for argument, given in zip(node.target._schema.arguments, node.args, strict=False):
        if not isinstance(argument.type, torch.TensorType):
            continue
        example = given.meta.get("val") if isinstance(given, fx.Node) else None
        if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
            return False
        if not statically_known_true(sym_eq(example.shape, result.shape)):
            return False
        if memory_order(example) != list(range(example.dim())) or not is_dense(example):
            return False
    return True


def row_major(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor that has the usual strides on its axes of size 1 too."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def permute_in_place(tensor: torch.Tensor, perm: list[int]) -> torch.Tensor:
    """A view would do, but autograd does not let the caller write to one that is a result."""
    view = tensor.permute(perm)
    return tensor.as_strided_(view.shape, view.stride())


def relabel_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """For strides under which every element stays where it is."""
    return tensor.as_strided_(tensor.shape, strides)


def spread(tensor: torch.Tensor, strides: Sequence[int], offset: int) -> torch.Tensor:
    """A copy with those strides and that offset, whose storage is zero elsewhere."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    storage = tensor.new_zeros(offset + last + 1 if tensor.numel() else offset)
    result = storage.as_strided_(tensor.shape, strides, offset)
    # `copy_` refuses an axis whose entries all share one place.
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[distinct] = tensor[distinct]
    return result

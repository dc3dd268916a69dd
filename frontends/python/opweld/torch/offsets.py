"""Takes out the offset with which torchao makes int8 activations unsigned.

For CPUs with VNNI it writes `_int_mm(a + 128, b) - 128 * b.sum(0)`, which reads the weights twice.
That is `_int_mm(a, b)` exactly, and the compiler finds the offsets that its own target needs.
"""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

_OFFSET = 128


def cancel(graph: fx.Graph) -> None:
    for product in graph.find_nodes(op="call_function", target=aten._int_mm.default):
        unsigned, weights = product.args
        signed = _before_offset(unsigned)
        if signed is None or len(product.users) != 1:
            continue
        (difference,) = product.users
        minuend, correction = _operands(difference, aten.sub.Tensor, 2)
        if minuend is product and _is_correction(correction, weights):
            product.update_arg(0, signed)
            difference.replace_all_uses_with(product)
            _erase_unused(difference)
            _erase_unused(unsigned)


def _operands(node: Any, op: Any, count: int) -> tuple[Any, ...]:
    """They are all `None` unless it is that op, with so many and no `alpha`."""
    is_it = isinstance(node, fx.Node) and node.target is op and len(node.args) == count
    return node.args if is_it and "alpha" not in node.kwargs else (None,) * count


def _has_dtype(node: Any, dtype: torch.dtype) -> bool:
    return isinstance(node, fx.Node) and node.meta["val"].dtype == dtype


def _before_offset(unsigned: fx.Node) -> fx.Node | None:
    (total,) = _operands(unsigned, aten._to_copy.default, 1)
    wide, offset = _operands(total, aten.add.Tensor, 2)
    (signed,) = _operands(wide, aten._to_copy.default, 1)
    dtypes = ((unsigned, torch.uint8), (wide, torch.int32), (signed, torch.int8))
    is_it = offset == _OFFSET and all(_has_dtype(*typed) for typed in dtypes)
    return signed if is_it else None


def _is_correction(node: Any, weights: fx.Node) -> bool:
    sums, factor = _operands(node, aten.mul.Tensor, 2)
    is_of_columns = _operands(sums, aten.sum.dim_IntList, 3) == (weights, [0], True)
    return factor == _OFFSET and is_of_columns and _has_dtype(node, torch.int32)


def _erase_unused(node: fx.Node) -> None:
    if node.users or node.op != "call_function":
        return
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    for operand in operands:
        _erase_unused(operand)

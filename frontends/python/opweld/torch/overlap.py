"""Calls in which an input that is updated shares memory with another.

A functional graph reads every input before it writes to any, which is eager's result only if they
are apart. Dynamo has no guard for that. So graphs are always traced for inputs that are apart, each
call is checked, and one whose inputs overlap runs in eager.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._guards import TracingContext

# The steps that NumPy may take to tell interleaved tensors apart. Slices need a few for each axis.
_EFFORT = 1000


def has_memory(x: Any) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_nested
    return is_plain and x.layout == torch.strided and not x.is_meta and torch._C._has_storage(x)


def held_apart(inputs: Sequence[Any]) -> list[Any]:
    """Dynamo's example inputs, with no storage in common.

    AOTAutograd would merge those that share one, and build their offsets into the graph.
    """
    users = Counter(x.untyped_storage() for x in inputs if has_memory(x))
    return [_twin(x) if has_memory(x) and users[x.untyped_storage()] > 1 else x for x in inputs]


def _twin(x: torch.Tensor) -> torch.Tensor:
    # A slice of a storage counts as another, and copies nothing.
    twin = x.new_empty(0).set_(x.untyped_storage()[:], x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(twin, x.is_conj())
    torch._C._set_neg(twin, x.is_neg())
    twin.requires_grad_(x.requires_grad)
    if not x.is_leaf:
        # Autograd lets no leaf be updated. This gives it a history, again with no copy.
        with torch.enable_grad():
            twin = torch._C._functions.DelayedError("only an example", 1)(twin)
    # This is how its sizes get the symbols that Dynamo gave them.
    contexts = TracingContext.get().tensor_to_context
    if x in contexts:
        contexts[twin] = contexts[x]
    return twin


def updated_inputs(count: int) -> set[int]:
    """While AOTAutograd compiles a graph of `count` inputs: the positions of those it updates."""
    inputs = TracingContext.get().fw_metadata.input_info
    updated = {position for position, about in enumerate(inputs) if about.mutates_data}
    # Tensor subclasses are taken apart, and then the positions are not Dynamo's.
    if updated and len(inputs) != count:
        return set(range(count))
    return updated


def any_overlap(args: Sequence[Any], tensors: Sequence[int], updated: Collection[int]) -> bool:
    """`tensors` and `updated` are positions among the call's arguments.

    It goes through the tensors by address, and looks closer only at those whose spans meet.
    """
    starts = sorted([(args[position].data_ptr(), position) for position in tensors])
    # The ends and positions of the earlier tensors that may reach the next.
    spans: list[tuple[int, int]] = []
    for start, position in starts:
        spans = [span for span in spans if span[0] > start]
        for _, other in spans:
            is_written = position in updated or other in updated
            if is_written and _share_elements(args[position], args[other]):
                return True
        spans.append((start + _span(args[position]), position))
    return False


def _span(x: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if x.is_contiguous():
        return int(x.nbytes)
    last = sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)])
    return int((last + 1) * x.itemsize)


def _share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.device != b.device or a.numel() == 0 or b.numel() == 0:
        return False
    first = _addresses(a)
    second = _addresses(b)
    return np.may_share_memory(first, second, max_work=_EFFORT)  # type: ignore[arg-type]


def _addresses(x: torch.Tensor) -> Any:
    """An array at the tensor's addresses, on whatever device. It must not be read."""
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"|V{x.itemsize}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))

"""The `_foreach_` ops of optimisers, as the same op on each tensor.

They exist to save launches, which fusion does better: a parameter's update becomes one kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten

# These take what the function of the same name does.
_SAME = """
    abs add ceil clamp_max clamp_min cos div erf erfc exp expm1 floor lerp log log1p max mul neg pow
    reciprocal round rsqrt sigmoid sign sin sqrt sub tanh trunc
"""


def _plus_scaled(combine: Callable[..., Any], x: Any, a: Any, b: Any, value: Any = 1) -> Any:
    return combine(x, a, b, value=value)


def _norm(x: torch.Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Any:
    return torch.linalg.vector_norm(x, order, dtype=dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME.split()},
    "addcdiv": partial(_plus_scaled, torch.addcdiv),
    "addcmul": partial(_plus_scaled, torch.addcmul),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Any], *args: Any, **named: Any) -> list[torch.Tensor]:
    """A list has an operand for each tensor, and anything else serves them all."""
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [function(*operands, **named) for operands in zip(*columns, strict=True)]


def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name, function in _FUNCTIONS.items():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            op = getattr(packet, overload)
            # That form has a vector with a number for each tensor.
            has_scalars = name.startswith("addc") and overload == "Tensor"
            if not op._schema.is_mutable and not has_scalars:
                table[op] = partial(_for_each, function)
    return table

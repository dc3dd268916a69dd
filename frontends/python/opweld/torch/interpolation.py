"""`interpolate`, as opweld's `resize` along one axis after another.

The tables of taps follow the formulas of PyTorch's CPU kernels. They depend on sizes alone, so they
are folded when those are known.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from .builder import wide

Tables = tuple[torch.Tensor, torch.Tensor]

_LIBRARY = torch.library.Library("opweld", "FRAGMENT")
_LIBRARY.define("resize(Tensor x, Tensor indices, Tensor weights, int axis) -> Tensor")
# PyTorch's kernels for these work in fixed point and round after each axis. Its tracing replaces
# them by floats, which are often off by one. This op has no lowering, so the kernels run.
_LIBRARY.define(
    "interpolate_uint8(Tensor input, SymInt[]? size, float[]? scale_factor, str mode,"
    " bool? align_corners, bool? recompute_scale_factor, bool antialias) -> Tensor"
)
_LIBRARY.impl("interpolate_uint8", functional.interpolate, "CompositeExplicitAutograd")
torch.library.register_fake("opweld::interpolate_uint8", functional.interpolate, lib=_LIBRARY)


def _beside_taps(table: torch.Tensor, x: torch.Tensor, axis: int) -> torch.Tensor:
    return table.reshape(*table.shape, *[1] * (x.dim() - axis - 1))


def _resize(
    x: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor, axis: int
) -> torch.Tensor:
    """The tables are `[taps, length]`, and an index of -1 is skipped."""
    entries = x.index_select(axis, indices.clamp(min=0).flatten()).unflatten(axis, indices.shape)
    terms = entries * _beside_taps(weights, x, axis)
    return terms.where(_beside_taps(indices >= 0, x, axis), 0).sum(axis).contiguous()


def _remember(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    x, indices, weights, ctx.axis = inputs
    ctx.shape = x.shape
    ctx.save_for_backward(indices, weights)


def _resize_backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
    indices, weights = ctx.saved_tensors
    shares = dy.unsqueeze(ctx.axis) * _beside_taps(weights, dy, ctx.axis)
    shares = shares.where(_beside_taps(indices >= 0, dy, ctx.axis), 0).flatten(
        ctx.axis, ctx.axis + 1
    )
    dx = dy.new_zeros(ctx.shape).index_add(ctx.axis, indices.clamp(min=0).flatten(), shares)
    return dx, None, None, None


_LIBRARY.impl("resize", _resize, "CompositeExplicitAutograd")
torch.library.register_fake("opweld::resize", _resize, lib=_LIBRARY)
torch.library.register_autograd(
    "opweld::resize", _resize_backward, setup_context=_remember, lib=_LIBRARY
)


def _linear(distance: torch.Tensor) -> torch.Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: torch.Tensor, a: float) -> torch.Tensor:
    """Keys's kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return near.where(distance <= 1, far.where(distance < 2, 0))


def _taps(
    places: torch.Tensor, size: int, scale: float, is_cubic: bool, align_corners: bool
) -> Tables:
    """For the `places` of the result along an axis that has `size` entries in the image."""
    centres = places * scale if align_corners else (places + 0.5) * scale - 0.5
    if not is_cubic:
        centres = centres.clamp(min=0)
    below = centres.floor().clamp(max=size - 1)
    fraction = (centres - below).clamp(0, 1)
    first, count = (-1, 4) if is_cubic else (0, 2)
    steps = torch.arange(first, first + count, device=places.device)[:, None]
    indices = (below.long() + steps).clamp(0, size - 1)
    if is_cubic:
        return indices, _cubic((fraction - steps).abs(), -0.75)
    return indices, fraction.where(steps == 1, 1 - fraction)


def _antialiased_taps(places: torch.Tensor, size: int, scale: float, is_cubic: bool) -> Tables:
    """Likewise, with the filter as wide as the step between the places."""
    widening = scale if scale >= 1 else 1.0
    support = widening * (2 if is_cubic else 1)
    centres = (places + 0.5) * scale
    first = (centres - support + 0.5).long().clamp(min=0)
    end = (centres + support + 0.5).long().clamp(max=size)
    indices = first + torch.arange(2 * math.ceil(support) + 1, device=places.device)[:, None]
    distance = ((indices - centres + 0.5) * (1 / widening)).abs()
    weights = (_cubic(distance, -0.5) if is_cubic else _linear(distance)).where(indices < end, 0)
    total = weights.sum(0)
    return indices.where(indices < end, -1), weights / total.where(total != 0, 1)


def _each(given: Any, count: int) -> Any:
    return given if given is None or isinstance(given, list | tuple) else [given] * count


def _repeated(x: torch.Tensor, like: torch.Tensor, factors: Any) -> torch.Tensor | None:
    """Enlarging by powers of two is a broadcast, whose gradient is a sum and no scatter.

    With other factors, PyTorch's rounding of a source's position may not be a division's.
    """
    shape, repeated = [*x.shape[:2]], [*x.shape[:2]]
    for axis in range(2, x.dim()):
        old, new = x.shape[axis], like.shape[axis]
        factor = next((own for own in (1, 2, 4, 8) if statically_known_true(new == old * own)), 0)
        if not factor or (factors and factors[axis - 2] != factor):
            return None
        shape += [old, 1]
        repeated += [old, factor]
    y = x.reshape(shape).expand(repeated).reshape(like.shape)
    return y.clone(memory_format=suggest_memory_format(like))


def interpolate(
    x: torch.Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor | None:
    """As `functional.interpolate`, where opweld has a better way than gathers."""
    factors = _each(scale_factor, x.dim() - 2)
    settings = (
        _each(size, x.dim() - 2),
        factors,
        mode,
        align_corners,
        recompute_scale_factor,
        antialias,
    )
    if x.dtype == torch.uint8 and x.dim() == 4 and mode in ("bilinear", "bicubic"):
        rounded: torch.Tensor = torch.ops.opweld.interpolate_uint8(x, *settings)
        return rounded
    if mode in ("nearest", "nearest-exact") and x.requires_grad:
        return _repeated(x, functional.interpolate(x, *settings), factors)
    if mode not in ("linear", "bilinear", "trilinear", "bicubic") or not x.is_floating_point():
        return None

    # PyTorch's result is not used, but it checks the arguments and shows the type and layout.
    like = functional.interpolate(x, *settings)
    scales = None if recompute_scale_factor else factors
    y = resized(x.to(wide(like.dtype)), like.shape[2:], scales, mode, align_corners, antialias)
    return y.to(like.dtype).contiguous(memory_format=suggest_memory_format(like))


def resized(
    x: torch.Tensor,
    sizes: Sequence[int],
    factors: Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    antialias: bool,
) -> torch.Tensor:
    """Linear or cubic interpolation of wide floats, to these sizes of the last axes."""
    is_cubic = mode == "bicubic"
    y = x
    # The last axis takes gathers, so it goes when the image is smallest.
    shrinks = statically_known_true(math.prod(sizes) < math.prod(x.shape[2:]))
    for axis in sorted(range(2, x.dim()), reverse=not shrinks):
        old = x.shape[axis]
        new = sizes[axis - 2]
        if align_corners:
            scale = (old - 1) / torch.sym_max(new - 1, 1)
        elif factors is None:
            scale = old / new
        elif (antialias or not is_cubic) and x.is_cpu and old == new:
            # These kernels copy an axis that keeps its size, whatever the factor.
            scale = 1.0
        else:
            scale = 1 / factors[axis - 2]
        places = torch.arange(new, device=x.device).to(y.dtype)
        if antialias:
            tables = _antialiased_taps(
                places, old, scale if new > 1 or not align_corners else 0.0, is_cubic
            )
        else:
            tables = _taps(places, old, scale, is_cubic, bool(align_corners))
        y = torch.ops.opweld.resize(y, *tables, axis)
    return y

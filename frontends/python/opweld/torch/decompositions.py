"""The ops that PyTorch is asked to spell in others, before opweld sees a graph."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.fx.experimental.symbolic_shapes import guard_int

from . import foreach
from .ops import LOWERINGS
from .ops.sampling import BILINEAR

# Those that Core ATen keeps or leaves out, and whose decompositions need only what is lowered.
# In parts, a log-softmax need not be stored: its gradient takes the logits and two numbers a row.
_MORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _log_softmax
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d addmv
    dist adaptive_max_pool2d grid_sampler_2d linalg_vector_norm narrow_copy permute_copy unbind_copy
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d view_copy
"""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    table = {**_core_aten_decompositions_post_autograd(), **more, **foreach.decompositions()}
    sampler = torch.ops.aten.grid_sampler_2d.default

    def sample(x: torch.Tensor, grid: torch.Tensor, mode: int, *settings: Any) -> Any:
        return NotImplemented if mode == BILINEAR else table[sampler](x, grid, mode, *settings)

    unlowered = {op: decomposition for op, decomposition in table.items() if op not in LOWERINGS}
    int4_product = torch.ops.aten._weight_int4pack_mm_for_cpu.default
    return unlowered | {sampler: sample, int4_product: _fix_int4_channels}


def _fix_int4_channels(x: torch.Tensor, packed: torch.Tensor, *_: Any) -> Any:
    """The packing depends on the number of channels, so the graph is guarded on that."""
    guard_int(packed.shape[0])
    return NotImplemented

"""Leaves the interpolation of uint8 images to PyTorch.

Its kernels work in fixed point and round after each axis. Before any back end is asked, its tracing
replaces them by floats, which are often off by one. So they are hidden from the tracing.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import fx
from torch.nn import functional

_LIBRARY = torch.library.Library("opweld", "FRAGMENT")
_LIBRARY.define(
    "interpolate_uint8(Tensor input, SymInt[]? size, float[]? scale_factor, str mode,"
    " bool? align_corners, bool? recompute_scale_factor, bool antialias) -> Tensor"
)
_LIBRARY.impl("interpolate_uint8", functional.interpolate, "CompositeExplicitAutograd")
torch.library.register_fake("opweld::interpolate_uint8", functional.interpolate, lib=_LIBRARY)


def _is_image(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype == torch.uint8 and x.dim() == 4


def _pair(given: Any) -> Any:
    return given if given is None or isinstance(given, list | tuple) else [given] * 2


class _Hiding(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # `interpolate` passes on all but its input by name.
        if (
            function is functional.interpolate
            and _is_image(args[0])
            and kwargs["mode"] in ("bilinear", "bicubic")
        ):
            sizes = {name: _pair(kwargs[name]) for name in ("size", "scale_factor")}
            return torch.ops.opweld.interpolate_uint8(*args, **kwargs | sizes)
        return function(*args, **kwargs or {})


def exact_resizing(module: fx.GraphModule) -> AbstractContextManager[Any]:
    """To be entered while Dynamo's graph is traced. It slows that, so only if there is an image."""
    examples = (node.meta.get("example_value") for node in module.graph.nodes)
    return _Hiding() if any(map(_is_image, examples)) else nullcontext()

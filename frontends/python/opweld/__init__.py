"""A tensor op-graph compiler: fused, vectorised, threaded kernels, compiled once for all shapes.

>>> import numpy as np, opweld
>>> softmax = opweld.compile("graph f(x: f32[..., n]) -> (y) { y = softmax(x) }")
>>> softmax(np.zeros((1, 2), np.float32))
array([[0.5, 0.5]], dtype=float32)
"""

from . import _native
from ._builder import Graph, Value
from ._module import Module, compile, load
from ._native import Cancellation, Cancelled, Error, Size, synchronize
from ._session import Session

__all__ = [
    "Cancellation",
    "Cancelled",
    "Error",
    "Graph",
    "Module",
    "Session",
    "Size",
    "Value",
    "compile",
    "load",
    "stats",
    "synchronize",
]
__version__ = _native.VERSION


def stats() -> dict[str, float]:
    """`compiles`, the graphs compiled in this process, and `compile_seconds`, what they took."""
    compiles, seconds = _native.totals()
    return {"compiles": compiles, "compile_seconds": seconds}

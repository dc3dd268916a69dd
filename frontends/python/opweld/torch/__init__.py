"""opweld in PyTorch: norms that compile themselves, and the back end of `torch.compile`."""

from . import version  # noqa: F401
from .norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]

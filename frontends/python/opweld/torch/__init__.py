"""opweld in PyTorch: norms that compile themselves, and the back end of `torch.compile`."""

from .norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]

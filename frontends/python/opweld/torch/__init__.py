"""opweld in PyTorch: modules that compile themselves, and the back end of `torch.compile`."""

from . import version  # noqa: F401
from .experts import MixtureOfExperts
from .fused_norms import (
    LayerNormLinear,
    Quantized,
    QuantizedLayerNorm,
    QuantizedRMSNorm,
    RMSNormLinear,
)
from .norms import LayerNorm, RMSNorm

__all__ = [
    "LayerNorm",
    "LayerNormLinear",
    "MixtureOfExperts",
    "Quantized",
    "QuantizedLayerNorm",
    "QuantizedRMSNorm",
    "RMSNorm",
    "RMSNormLinear",
]

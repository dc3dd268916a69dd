"""Refuses a PyTorch that is too old. The rest of the package imports its internals after this."""

import torch

from .._native import Error

OLDEST = (2, 11)

# By the release alone, so that a development build such as 2.11.0a0 counts as 2.11.
if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST:
    raise Error(
        f"opweld needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, but found {torch.__version__};"
        " run `pip install --upgrade torch`"
    )

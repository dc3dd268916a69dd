"""What each ATen op is in opweld's IR. Importing a module here fills the table."""

from . import (  # noqa: F401
    attention,
    creation,
    groups,
    indexing,
    movement,
    norms,
    pointwise,
    products,
    quantized,
    recurrent,
    reductions,
    sampling,
    selection,
    transformer,
    windows,
)
from .table import LOWERINGS, VIEWS, Context, Scalar, operands

__all__ = ["LOWERINGS", "VIEWS", "Context", "Scalar", "operands"]

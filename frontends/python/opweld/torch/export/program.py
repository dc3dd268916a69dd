"""Reads an exported program, and has PyTorch spell it in functional ops that have lowerings."""

import copy
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from ..._native import Error
from .. import interpolation
from ..builder import wide
from ..decompositions import decompositions
from ..ops import LOWERINGS

aten = torch.ops.aten

# The ops that `interpolate` is exported as, with its `mode` and `antialias`.
_INTERPOLATIONS = {
    aten.upsample_linear1d.vec: ("linear", False),
    aten.upsample_bilinear2d.vec: ("bilinear", False),
    aten.upsample_trilinear3d.vec: ("trilinear", False),
    aten.upsample_bicubic2d.vec: ("bicubic", False),
    aten._upsample_bilinear2d_aa.vec: ("bilinear", True),
    aten._upsample_bicubic2d_aa.vec: ("bicubic", True),
}


def load(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            is_archive = zipfile.is_zipfile(file)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if not is_archive:
        raise Error(f"{path} is no archive of `torch.export.save`; save the program again")
    try:
        return torch.export.load(path)
    except Exception as error:
        raise Error(
            f"PyTorch {torch.__version__} cannot load {path}: {error}; first import the packages"
            " that define its custom ops and its input and output classes, or export it again"
        ) from error


def input_axes(program: ExportedProgram) -> list[torch.SymInt]:
    """The sizes of its inputs that are dynamic."""
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for x in examples if isinstance(x, torch.Tensor) for size in x.shape]
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def functional(program: ExportedProgram) -> ExportedProgram:
    """The same program, in which each update of a tensor has become an output."""
    if program.graph_signature.backward_signature is not None:
        raise Error("this program has a backward pass; export the forward pass alone")
    for size in input_axes(program):
        _restore_root(size)
    try:
        with warnings.catch_warnings():
            # PyTorch warns of its own use of its own deprecated classes.
            warnings.simplefilter("ignore", FutureWarning)
            return _with_updatable_attributes(program).run_decompositions(_table())
    except Exception as error:
        raise Error(f"PyTorch cannot trace the exported program again: {error}") from error


def _with_updatable_attributes(program: ExportedProgram) -> ExportedProgram:
    """Tracing refuses to update a plain attribute, or a tensor that has two names.

    Hugging Face's static caches are both: each is also a buffer, which nothing uses. So plain
    attributes become buffers here, and an unused name gets a tensor of its own.
    """
    specs = program.graph_signature.input_specs
    placeholders = program.graph.find_nodes(op="placeholder")
    idle = {spec.target for spec, node in zip(specs, placeholders, strict=True) if not node.users}

    def as_buffer(spec: InputSpec) -> InputSpec:
        if spec.kind is not InputKind.CONSTANT_TENSOR:
            return spec
        return replace(spec, kind=InputKind.BUFFER, persistent=False)

    def apart(name: str, x: Any) -> Any:
        return torch.empty_like(x) if name in idle and type(x) is torch.Tensor else x

    changed = copy.copy(program)
    changed._graph_signature = replace(
        program.graph_signature, input_specs=[*map(as_buffer, specs)]
    )
    changed._state_dict = {name: apart(name, x) for name, x in program.state_dict.items()}
    changed._constants = {name: apart(name, x) for name, x in program.constants.items()}
    return changed


def _restore_root(size: torch.SymInt) -> None:
    """`torch.export.load` notes the range and example of a derived size, such as `2 * n + 1`,
    where tracing expects only those of `n`.
    """
    expression = size.node.expr
    shapes = size.node.shape_env
    if expression.is_Symbol:
        return
    shapes.var_to_range.pop(expression, None)
    unknown = expression.free_symbols - shapes.backed_var_to_val.keys()
    if len(unknown) == 1 and size.node.hint is not None:
        (root,) = unknown
        known = expression.xreplace(shapes.backed_var_to_val)
        for example in sympy.solve(known - size.node.hint, root)[:1]:
            shapes.add_backed_var_to_val(root, int(example))


@cache
def _table() -> dict[Any, Callable[..., Any]]:
    """An exported program still has composite ops, such as `linear`, which Dynamo's have lost."""
    core = torch.export.default_decompositions().materialize()
    table = {op: rule for op, rule in core.items() if op not in LOWERINGS} | decompositions()
    return table | {op: partial(_interpolate, op, table[op]) for op in _INTERPOLATIONS}


def _interpolate(
    op: Any, gathers: Any, x: torch.Tensor, size: Any, align_corners: bool, factors: Any
) -> Any:
    if not x.is_floating_point():
        return gathers(x, size, align_corners, factors)
    mode, antialias = _INTERPOLATIONS[op]
    sizes = upsample_compute_output_size(x.shape, size, factors)
    y = interpolation.resized(x.to(wide(x.dtype)), sizes, factors, mode, align_corners, antialias)
    return y.to(x.dtype)

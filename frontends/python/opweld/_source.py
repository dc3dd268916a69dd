"""What `compile` takes, and how the native module is given each kind."""

import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias, cast

from . import _native
from ._builder import Graph
from ._native import Error
from ._settings import Settings


class OnnxModel(Protocol):
    def SerializeToString(self) -> bytes: ...  # noqa: N802


class ExportedProgram(Protocol):
    def run_decompositions(self) -> Any: ...


Source: TypeAlias = str | bytes | PathLike[str] | Graph | OnnxModel | ExportedProgram
Origin: TypeAlias = str | Path | _native.Onnx | _native.Graph


def path_of(source: Source) -> Path | None:
    """The file that it names, if it is no graph's text."""
    if not isinstance(source, str | PathLike):
        return None
    # Both forms of a graph have braces, and a file's name ends in its format.
    suffixes = (".ow", ".json", ".onnx", ".pt2")
    if isinstance(source, str) and "{" in source and not source.endswith(suffixes):
        return None
    return Path(cast("str | PathLike[str]", source))


def is_exported(source: Source) -> bool:
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(source, export.ExportedProgram)


def exporter() -> Any:
    """The package that converts exported programs, which needs PyTorch."""
    try:
        from .torch import export
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise Error("reading a .pt2 file needs PyTorch; run `pip install torch`") from None
    return export


def read(
    source: Source, settings: Settings, inputs: Mapping[str, Any]
) -> tuple[Origin, Settings, dict[str, Any]]:
    """An exported program adds to the settings and to the sample inputs."""
    path = path_of(source)
    if not is_exported(source) and (path is None or path.suffix.lower() != ".pt2"):
        return _origin(source, path), settings, dict(inputs)
    export = exporter()
    made = export.convert(path or source)
    settings = export.settings_for(made, settings, has_samples=bool(inputs))
    return made.graph, settings, export.samples_for(made, settings, inputs)


def _origin(source: Source, path: Path | None) -> Origin:
    if path is not None:
        return _native.Onnx(path) if path.suffix.lower() == ".onnx" else path
    if isinstance(source, str):
        return source
    if isinstance(source, Graph):
        return source._finished()
    if isinstance(source, bytes):
        return _native.Onnx(source)
    if serialize := getattr(source, "SerializeToString", None):
        return _native.Onnx(serialize())
    message = f"expected a path, a graph's text or an ONNX model, but found {type(source)}"
    if hasattr(source, "state_dict"):
        message += "; for a PyTorch module, pass `torch.export.export(module, example_inputs)`"
    raise TypeError(message)

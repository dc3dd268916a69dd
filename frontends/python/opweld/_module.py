"""Compiled graphs, and the ways to get one."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from . import _native
from ._native import Engine, Error


class OnnxModel(Protocol):
    def SerializeToString(self) -> bytes: ...  # noqa: N802


class Module:
    """A compiled graph, which any number of threads may call at once.

    It takes NumPy arrays, PyTorch tensors and other DLPack tensors, by position or by name. It
    returns one output as it is and several as a tuple: PyTorch's tensors if any input is one, and
    otherwise NumPy's arrays.
    """

    def __init__(self, engine: Engine, threads: int | None) -> None:
        self._engine, self._threads = engine, threads
        self._inputs, self._outputs = map(dict, engine.ports())

    @property
    def inputs(self) -> dict[str, str]:
        """The type of each input, by name and in order."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, str]:
        """The type of each output, by name and in order."""
        return dict(self._outputs)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        results = self._engine.run(self._arranged(args, named) if named else args)
        return results[0] if len(results) == 1 else results

    def run_into(self, outputs: Mapping[str, Any], /, *args: Any, **named: Any) -> Any:
        """Like a call, but writes the named outputs to the given tensors, which may be inputs."""
        if unknown := [name for name in outputs if name not in self._outputs]:
            known = ", ".join(self._outputs)
            raise Error(f"there is no output `{unknown[0]}`; the outputs are [{known}]")
        into = [outputs.get(name) for name in self._outputs]
        for tensor in outputs.values():
            if hasattr(tensor, "__torch_dispatch__"):
                # PyTorch's autograd then refuses a tensor that it had saved before this call.
                sys.modules["torch"].autograd.graph.increment_version(tensor)
        results = self._engine.run(self._arranged(args, named) if named else args, into)
        return results[0] if len(results) == 1 else results

    def save(self, path: str | PathLike[str]) -> None:
        """Writes an artifact, for `load`, the command and the runtimes."""
        self._engine.save(path)

    def _arranged(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = list(self._inputs)[len(args) :]
        if named.keys() != set(rest):
            self._engine.check_names([*list(self._inputs)[: len(args)], *named])
        return (*args, *(named[name] for name in rest))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._engine.to_bytes(), self._threads)

    def __repr__(self) -> str:
        def listed(ports: dict[str, str]) -> str:
            return ", ".join(f"{name}: {ty}" for name, ty in ports.items())

        return f"<opweld.Module ({listed(self._inputs)}) -> ({listed(self._outputs)})>"


class _Specialising(Module):
    """An ONNX model with inputs whose values decide shapes. It is compiled for each set of them."""

    def __init__(
        self, build: Callable[[dict[str, Any]], Module], names: list[str], why: str
    ) -> None:
        self._build, self._names, self._why = build, names, why
        # By the names of the inputs that were bound, and then by their values.
        self._modules: dict[tuple[str, ...], dict[tuple[Any, ...], Module]] = {}

    def __getattr__(self, name: str) -> Any:
        if name in ("_engine", "_inputs", "_outputs"):
            raise Error(f"{self._why}, which in Python is `inputs=`")
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self.run_into({}, *args, **named)

    def run_into(self, outputs: Mapping[str, Any], /, *args: Any, **named: Any) -> Any:
        given = [*self._names[: len(args)], *named]
        if len(args) > len(self._names) or sorted(given) != sorted(self._names):
            found = f"{len(args)} by position and [{', '.join(named)}] by name"
            raise Error(f"expected the inputs [{', '.join(self._names)}], but found {found}")
        tensors = dict(zip(given, [*args, *named.values()], strict=True))
        module = self._module_for(tensors)
        return module.run_into(outputs, *(tensors[name] for name in module._inputs))

    def _module_for(self, tensors: dict[str, Any]) -> Module:
        def values(names: tuple[str, ...]) -> tuple[Any, ...]:
            arrays = (np.asarray(tensors[name]) for name in names)
            return tuple((array.dtype, array.shape, array.tobytes()) for array in arrays)

        for bound, modules in list(self._modules.items()):
            if module := modules.get(values(bound)):
                return module
        module = self._build(tensors)
        bound = tuple(name for name in self._names if name not in module._inputs)
        return self._modules.setdefault(bound, {}).setdefault(values(bound), module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Specialising, (self._build, self._names, self._why)

    def __repr__(self) -> str:
        return f"<opweld.Module ({', '.join(self._names)}), compiled when it is called>"


def compile(
    source: str | bytes | PathLike[str] | OnnxModel,
    *,
    target: str | Sequence[str] = (),
    backend: str | None = None,
    precision: str | Sequence[str] = (),
    tolerance: float | None = None,
    plan: str | PathLike[str] | None = None,
    save_plan: str | PathLike[str] | None = None,
    dim: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    weights: Mapping[str, Any] | None = None,
    no_fuse: bool = False,
    tune: bool = False,
    tune_seconds: float | None = None,
    no_cache: bool = False,
    threads: int | None = None,
) -> Module:
    """Compiles a file (.ow, .json or .onnx), a graph's text or JSON, or an ONNX model or its bytes.

    The options are those of the command, with tensors by name where it takes files.
    """
    flags = to_flags(
        target=target,
        backend=backend,
        precision=precision,
        tolerance=tolerance,
        plan=plan,
        save_plan=save_plan,
        dim=[f"{name}={size}" for name, size in (dim or {}).items()],
        no_fuse=no_fuse,
        tune=tune,
        tune_seconds=tune_seconds,
        no_cache=no_cache,
        threads=threads,
    )
    origin, constants = _origin(source), dict(weights or {})
    build = partial(_build, origin, flags, constants, threads)
    try:
        return build(dict(inputs or {}))
    except _native.NeedsValue as error:
        assert not isinstance(origin, str), "only ONNX has such inputs"
        names = _native.onnx_inputs(origin if isinstance(origin, bytes) else origin.read_bytes())
        return _Specialising(build, [name for name in names if name not in constants], str(error))


def load(path: str | PathLike[str], *, threads: int | None = None) -> Module:
    """Loads an artifact. It holds native code, so load only those that you trust."""
    return Module(_native.load(Path(path), threads), threads)


def to_flags(**options: Any) -> list[str]:
    """The command line that says the same."""
    flags = []
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                flags.append(flag if value is True else f"{flag}={value}")
    return flags


def _origin(source: str | bytes | PathLike[str] | OnnxModel) -> str | bytes | Path:
    # Both forms of a graph have braces, and a file's name ends in its format.
    if isinstance(source, str) and "{" in source and not source.endswith((".ow", ".json", ".onnx")):
        return source
    if isinstance(source, str | PathLike):
        return Path(source)
    if isinstance(source, bytes):
        return source
    if hasattr(source, "SerializeToString"):
        return source.SerializeToString()
    raise TypeError(f"expected a path, a graph's text or an ONNX model, but found {type(source)}")


def _build(
    origin: str | bytes | Path,
    flags: list[str],
    weights: dict[str, Any],
    threads: int | None,
    inputs: dict[str, Any],
) -> Module:
    return Module(_native.compile(origin, flags, weights, inputs, threads), threads)


def _unpickle(artifact: bytes, threads: int | None) -> Module:
    return Module(_native.load(artifact, threads), threads)

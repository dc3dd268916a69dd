"""Compiled graphs, and the ways to get one."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from . import _native
from ._callee import Callee
from ._native import Engine, Error, Primal
from ._profile import profile
from ._reread import Reread
from ._session import Session, shapes_of
from ._settings import Settings, listed
from ._source import Origin, Source, is_exported, path_of, read

# A graph with up to so many bytes of weights is kept even in a process without PyTorch.
_SMALL_WEIGHTS = 64 << 20
# One with up to so many is kept, to be explained or inlined, even if it is to have no gradient.
_TINY_WEIGHTS = 1 << 20


class Module:
    """A compiled graph, which any number of threads may call at once.

    It takes NumPy arrays, PyTorch tensors and other DLPack tensors, by position or by name. It
    returns one output as it is and several as a tuple: PyTorch's tensors if any input is one, and
    otherwise NumPy's arrays. To autograd and `torch.compile`, a call is one of PyTorch's ops.
    """

    _limit: int | None = None

    def __init__(
        self,
        engine: Engine,
        threads: int | None,
        primal: Primal | None = None,
        is_differentiable: bool = True,
    ) -> None:
        self._engine = engine
        self._threads = threads
        self._callee = Callee.of_module(engine, primal, is_differentiable)
        self._reread: Reread | None = None
        self._inputs, self._outputs = map(dict, engine.ports())
        self._has_state = engine.has_state()

    @property
    def inputs(self) -> dict[str, str]:
        """The type of each input, by name and in order."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, str]:
        """The type of each output, by name and in order."""
        return dict(self._outputs)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if self._has_state:
            return self.session()(*args, **named)
        inputs = self._arranged(args, named) if named else args
        torch = sys.modules.get("torch")
        if torch is None:
            results = self._engine.run(inputs)
        elif (
            # PyTorch is making a graph of the call, or is watching its ops in some other way.
            torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        ) and _suits_an_op(torch, inputs):
            from .torch.custom_op import CALL

            results = tuple(CALL(list(inputs), self._callee.key))
        elif _is_recorded(torch, inputs):
            from ._autograd import Call

            results = Call.apply(self._callee, *inputs)
        else:
            results = self._engine.run(inputs)
        return results[0] if len(results) == 1 else results

    def run_into(self, outputs: Mapping[str, Any], /, *args: Any, **named: Any) -> Any:
        """Like a call, but writes the named outputs to the given tensors, which may be inputs."""
        if not outputs.keys() <= self._outputs.keys():
            unknown = next(name for name in outputs if name not in self._outputs)
            known = ", ".join(self._outputs)
            raise Error(f"there is no output `{unknown}`; the outputs are [{known}]")
        inputs = self._arranged(args, named) if named else args
        if "torch" in sys.modules:
            _announce_writing(inputs, [*outputs.values()])
        into = [outputs.get(name) for name in self._outputs]
        results = self._engine.run(inputs, into)
        return results[0] if len(results) == 1 else results

    def session(self) -> Session:
        """A sequence of calls that keeps the module's state, which starts empty."""
        return Session(self._engine.session(), self._arranged)

    def explain(self) -> dict[str, Any]:
        """What was fused, what was not, and why: the object that `opweld explain --json` prints."""
        primal = self._callee.primal or (self._reread and self._reread.primal())
        if not primal:
            raise Error(
                "this module has kept no graph to explain; get it from `opweld.compile`, with"
                " `differentiable=True`, or list its launches with `profile`"
            )
        _, as_json = primal.explain()
        return dict(json.loads(as_json))

    def profile(self, /, *args: Any, **named: Any) -> list[dict[str, Any]]:
        """Times each launch of a call on these inputs: the `launches` of `opweld bench --json`."""
        inputs = self._arranged(args, named) if named else args
        return profile(self._engine, tuple(map(_on_cpu, inputs)))

    def memory_needed(self, /, *args: Any, **named: Any) -> int:
        """The bytes of a call's intermediates and outputs. It takes the inputs or their shapes."""
        return self._engine.memory_needed(shapes_of(self._arranged(args, named)))

    @property
    def memory_limit(self) -> int | None:
        """A call that needs more bytes than this raises `Error`, before it has taken them."""
        return self._limit

    @memory_limit.setter
    def memory_limit(self, limit: int | None) -> None:
        if limit is not None and not (isinstance(limit, int) and 0 <= limit < 1 << 63):
            raise Error(f"expected a whole number of bytes or None, but found {limit!r}")
        self._limit = limit
        for engine in self._engines():
            engine.set_memory_limit(limit)

    @property
    def memory_held(self) -> int:
        """The bytes that finished calls have left for the next ones."""
        return sum(engine.memory_held() for engine in self._engines())

    def release_memory(self) -> None:
        """Gives those back. Calls that are running keep theirs, and so do sessions."""
        for engine in self._engines():
            engine.release_memory()

    def _engines(self) -> list[Engine]:
        return [self._engine]

    def save(self, path: str | PathLike[str]) -> None:
        """Writes an artifact, for `load`, the command and the runtimes."""
        self._engine.save(path)

    def _arranged(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = list(self._inputs)[len(args) :]
        if named.keys() != set(rest):
            self._engine.check_names([*list(self._inputs)[: len(args)], *named])
        return (*args, *(named[name] for name in rest))

    def __reduce__(self) -> tuple[Any, ...]:
        graph = self._callee.primal, self._callee.is_differentiable
        return _unpickle, (self._engine.to_bytes(), self._threads, *graph)

    def __repr__(self) -> str:
        def spelled(ports: dict[str, str]) -> str:
            return ", ".join(f"{name}: {ty}" for name, ty in ports.items())

        return f"<opweld.Module ({spelled(self._inputs)}) -> ({spelled(self._outputs)})>"


def _suits_an_op(torch: Any, inputs: Sequence[Any]) -> bool:
    """A custom op takes only tensors, and has no rules for `torch.func`."""
    if torch._C._are_functorch_transforms_active():
        return False
    return len(inputs) > 0 and all(isinstance(x, torch.Tensor) for x in inputs)


def _is_recorded(torch: Any, tensors: Sequence[Any]) -> bool:
    """Whether PyTorch's autograd has to see a call on these."""
    for tensor in tensors:
        if getattr(tensor, "requires_grad", False):
            return bool(torch.is_grad_enabled())
    # Forward mode is not served, but must not lose its tangents in silence.
    return bool(torch.autograd.forward_ad._current_level >= 0)


def _announce_writing(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Autograd then refuses any of the outputs that it had saved before this call."""
    if _is_recorded(sys.modules["torch"], [*inputs, *outputs]):
        raise Error(
            "`run_into` has no gradient, but a tensor requires one; call the module instead,"
            " or run this under `torch.no_grad()`"
        )
    for tensor in outputs:
        if hasattr(tensor, "__torch_dispatch__"):
            sys.modules["torch"].autograd.graph.increment_version(tensor)


class _Loaded(Module):
    """An artifact's module, which has no graph to compile again."""

    def _arranged(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        try:
            return super()._arranged(args, named)
        except Error as error:
            if named.keys() <= self._inputs.keys():
                raise
            raise Error(
                f"{error}; an artifact's inputs are fixed, so to override an ONNX initializer, "
                "compile the model with `inputs=` that name it"
            ) from None


@dataclass(frozen=True)
class _Recipe:
    """The arguments of `compile`. For an ONNX model it refers to no file or array of the caller."""

    origin: Origin
    settings: Settings
    weights: dict[str, _native.Weight]
    differentiable: bool | None

    def prepare(self, inputs: Mapping[str, Any]) -> _native.Prepared:
        return _native.prepare(self.origin, self.settings, self.weights, dict(inputs))

    def build(self, inputs: Mapping[str, Any]) -> Module:
        return _build(self.prepare(inputs), self.settings, self.differentiable)

    def has_optional_inputs(self) -> bool:
        return isinstance(self.origin, _native.Onnx) and bool(self.origin.optional_inputs())


def _build(prepared: _native.Prepared, settings: Settings, differentiable: bool | None) -> Module:
    primal = prepared.primal()
    # A session has no gradient.
    has_gradient = differentiable is not False and not settings.state and primal.has_float_input()
    # The most weights with which the graph is kept.
    if differentiable is not None:
        kept_bytes = sys.maxsize if differentiable else _TINY_WEIGHTS
    else:
        kept_bytes = sys.maxsize if has_gradient and "torch" in sys.modules else _SMALL_WEIGHTS
    kept = primal if primal.weight_bytes() <= kept_bytes else None
    del primal
    return Module(prepared.build(), settings.threads, kept, has_gradient)


class _Recompiling(Module):
    """An ONNX model that a call may have to compile again.

    It is compiled for each set of initializers that calls override, and for each set of values that
    decide shapes. `first` is what `compile` made of it, or why that had to wait for a call.
    """

    def __init__(self, recipe: _Recipe, first: Module | str) -> None:
        model = recipe.origin
        assert isinstance(model, _native.Onnx)
        self._recipe = recipe
        self._first = first
        self._required = [name for name in model.inputs() if name not in recipe.weights]
        self._optional = [name for name in model.optional_inputs() if name not in recipe.weights]
        self._known = frozenset([*self._required, *self._optional])
        self._positional = self._required
        # By the names that a call gave, then by those that were bound, and then by their values.
        self._modules: dict[frozenset[str], dict[tuple[str, ...], dict[Any, Module]]] = {}
        if isinstance(first, Module):
            vars(self).update(vars(first))
            self._positional = list(first._inputs)
            self._modules[frozenset(first._inputs)] = {(): {(): first}}

    def __getattr__(self, name: str) -> Any:
        if name in ("_engine", "_callee", "_inputs", "_outputs"):
            raise Error(f"{self._first}, which in Python is `inputs=`")
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        module, inputs = self._resolved(args, named)
        return module(*inputs)

    def run_into(self, outputs: Mapping[str, Any], /, *args: Any, **named: Any) -> Any:
        module, inputs = self._resolved(args, named)
        return module.run_into(outputs, *inputs)

    def profile(self, /, *args: Any, **named: Any) -> list[dict[str, Any]]:
        module, inputs = self._resolved(args, named)
        return module.profile(*inputs)

    def _resolved(
        self, args: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[Module, Sequence[Any]]:
        """The module that serves a call, and its inputs in order."""
        if isinstance(self._first, Module) and not named and len(args) == len(self._positional):
            return self._first, args
        tensors = dict(zip(self._positional, args, strict=False)) | named
        is_each_named_once = len(tensors) == len(args) + len(named)
        if not is_each_named_once or not set(self._required) <= tensors.keys() <= self._known:
            expected = f"the inputs [{', '.join(self._required)}]"
            if self._optional:
                expected += f", and by name any of [{', '.join(self._optional)}]"
            found = f"{len(args)} by position and [{', '.join(named)}] by name"
            raise Error(f"expected {expected}, but found {found}")
        module = self._module_for(tensors)
        return module, [tensors[name] for name in module._inputs]

    def _engines(self) -> list[Engine]:
        by_values = [modules for own in self._modules.values() for modules in own.values()]
        return [module._engine for modules in by_values for module in modules.values()]

    def _module_for(self, tensors: dict[str, Any]) -> Module:
        def values(names: tuple[str, ...]) -> tuple[Any, ...]:
            arrays = (np.asarray(_on_cpu(tensors[name])) for name in names)
            return tuple((array.dtype, array.shape, array.tobytes()) for array in arrays)

        by_bound = self._modules.setdefault(frozenset(tensors), {})
        for bound, modules in list(by_bound.items()):
            if module := modules.get(values(bound)):
                return module
        module = self._recipe.build({name: _on_cpu(tensor) for name, tensor in tensors.items()})
        if self._limit is not None:
            module.memory_limit = self._limit
        bound = tuple(sorted(name for name in tensors if name not in module._inputs))
        return by_bound.setdefault(bound, {}).setdefault(values(bound), module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recompiling, (self._recipe, self._first)

    def __repr__(self) -> str:
        if isinstance(self._first, Module):
            return repr(self._first)
        return f"<opweld.Module ({', '.join(self._required)}), compiled when it is called>"


def compile(
    source: Source,
    *,
    target: str | Sequence[str] = (),
    backend: str | None = None,
    precision: str | Sequence[str] = (),
    tolerance: float | None = None,
    plan: str | PathLike[str] | None = None,
    save_plan: str | PathLike[str] | None = None,
    quantize: str | None = None,
    state: str | Sequence[str] | Mapping[str, str] = (),
    state_dtype: str | None = None,
    last_position: str | Sequence[str] = (),
    dim: Mapping[str, int] | None = None,
    hint: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    weights: Mapping[str, Any] | None = None,
    no_fuse: bool = False,
    tune: bool = False,
    tune_seconds: float | None = None,
    no_cache: bool = False,
    threads: int | None = None,
    differentiable: bool | None = None,
) -> Module:
    """Compiles a file (.ow, .json, .onnx or .pt2), a graph's text or JSON, a `Graph`, an ONNX
    model or its bytes, or a program of `torch.export`.

    The options are those of the command, with tensors by name where it takes files.
    `differentiable` says whether the module keeps its graph, and so its weights, for autograd.
    """
    if isinstance(state, Mapping):
        state = [f"{past}={present}" for past, present in state.items()]
    settings = Settings(
        target=listed(target),
        backend=listed(backend),
        precision=listed(precision),
        tolerance=tolerance,
        plan=None if plan is None else _native.read_plan(plan),
        save_plan=save_plan,
        quantize=listed(quantize),
        state=listed(state),
        state_dtype=listed(state_dtype),
        last_position=listed(last_position),
        dim=list((dim or {}).items()),
        hint=list((hint or {}).items()),
        fuse=not no_fuse,
        tune=bool(tune),
        tune_seconds=tune_seconds,
        cache=not no_cache,
        threads=threads,
    )
    module = _compiled(source, settings, inputs or {}, weights or {}, differentiable)
    # A file can be read again, and a program shares its weights with the caller's model.
    can_reread = path_of(source) or (is_exported(source) and differentiable is not False)
    is_graph_lost = "_callee" in vars(module) and module._callee.primal is None
    if is_graph_lost and can_reread and not weights:
        module._reread = Reread(source, settings, _copies(inputs or {}))
    return module


def _compiled(
    source: Source,
    settings: Settings,
    inputs: Mapping[str, Any],
    weights: Mapping[str, Any],
    differentiable: bool | None,
) -> Module:
    origin, settings, samples = read(source, settings, inputs)
    recipe = _Recipe(origin, settings, _copies(weights), differentiable)
    del origin
    try:
        prepared = recipe.prepare(samples)
    except _native.NeedsValue as error:
        # A session's inputs are fixed.
        if settings.state:
            raise
        return _Recompiling(recipe, str(error))
    if settings.state or not recipe.has_optional_inputs():
        # Its weights can then be freed as they are packed.
        del recipe
        return _build(prepared, settings, differentiable)

    module = _build(prepared, settings, differentiable)
    model = recipe.origin
    assert isinstance(model, _native.Onnx)
    # What was bound stays bound, and the plan that was saved stays that of this module.
    names = {*model.inputs(), *model.optional_inputs()} - module._inputs.keys()
    bound = _copies({name: tensor for name, tensor in samples.items() if name in names})
    settings = replace(settings, save_plan=None)
    return _Recompiling(replace(recipe, settings=settings, weights=bound | recipe.weights), module)


def load(path: str | PathLike[str], *, threads: int | None = None, mmap: bool = False) -> Module:
    """Loads an artifact. It holds native code, so load only those that you trust.

    With `mmap`, processes share the file's pages, and nothing may write to it while they do.
    """
    read = _native.map if mmap else _native.load
    return _Loaded(read(Path(path), threads), threads)


def _copies(tensors: Mapping[str, Any]) -> dict[str, _native.Weight]:
    return {name: _native.Weight.of(name, tensor) for name, tensor in tensors.items()}


def _on_cpu(tensor: Any) -> Any:
    return tensor.detach().cpu() if hasattr(tensor, "__torch_dispatch__") else tensor


def _unpickle(artifact: bytes, threads: int | None, *graph: Any) -> Module:
    return Module(_native.load(artifact, threads), threads, *graph)

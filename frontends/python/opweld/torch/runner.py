"""Compiles a graph for a PyTorch device, and calls it on that device's tensors."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch

from .. import _native, _settings
from .._settings import listed
from .builder import DTYPES
from .dump import Folder, write_graph

Tensors = tuple[torch.Tensor, ...]

if _parallel_for := getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None):
    _native.borrow_threads(ctypes.c_void_p.from_buffer(_parallel_for).value)


@dataclass(frozen=True)
class Settings:
    """The `options` of `torch.compile`."""

    fallback: bool = True
    freeze: bool = False
    precision: str | Sequence[str] | None = None
    tolerance: float | None = None
    backend: str | None = None
    target: str | None = None
    tune: bool = False
    tune_seconds: float | None = None
    dump: Folder | None = None


@cache
def target_of(device: torch.device) -> str | None:
    if device.type == "cuda" and torch.version.cuda:
        major, minor = torch.cuda.get_device_capability(device)
        return _native.cuda_target(10 * major + minor)
    return "cpu" if device.type == "cpu" else None


def serves(tensor: torch.Tensor) -> bool:
    is_plain = tensor.dtype in DTYPES and tensor.layout == torch.strided
    return is_plain and target_of(tensor.device) is not None


def permitted_precision(device: torch.device) -> list[str]:
    """The policies that PyTorch's settings allow, where they are faster than fp32."""
    backends = torch.backends
    if device.type == "cuda":
        products, convolutions = backends.cuda.matmul, backends.cudnn.conv
    else:
        products, convolutions = backends.mkldnn.matmul, backends.mkldnn.conv
    policies = []
    for kind, setting in (
        ("matmul", products),
        ("attention", products),
        ("convolution", convolutions),
    ):
        policy = {"tf32": "tf32", "bf16": "bf32"}.get(setting.fp32_precision)
        if policy and _native.is_faster(target_of(device) or "", kind, policy):
            policies.append(f"{kind}={policy}")
    return policies


class Runner:
    def __init__(
        self,
        graph: _native.Graph,
        device: torch.device,
        settings: Settings,
        hints: Mapping[str, int] | None = None,
    ) -> None:
        precision = settings.precision or permitted_precision(device)
        is_interpreted = settings.backend == "interp"
        # One model may have graphs on both kinds of device.
        is_named = settings.target and settings.target.startswith("cuda") == (device.type == "cuda")
        target = settings.target if is_named else target_of(device)
        self._settings = _settings.Settings(
            target=listed(None if is_interpreted else target),
            backend=listed(settings.backend),
            precision=listed(precision),
            tolerance=settings.tolerance,
            hint=list((hints or {}).items()),
            tune=bool(settings.tune),
            tune_seconds=settings.tune_seconds,
            threads=None if is_interpreted else torch.get_num_threads(),
        )
        self._dump = settings.dump
        self._gpu = device.index if device.type == "cuda" else None
        self.inputs = graph.input_names()
        # The tuner and `auto` measure their choices on the inputs of the first call.
        measures = settings.tune or "auto" in map(str.lower, self._settings.precision)
        self._code = graph if measures else self._compile(graph, {})

    def _compile(self, graph: _native.Graph, inputs: dict[str, torch.Tensor]) -> _native.Engine:
        prepared = _native.prepare(graph, self._settings, {}, inputs)
        if self._dump is not None:
            write_graph(self._dump, graph, prepared.primal())
        return prepared.build()

    def __call__(
        self, *inputs: torch.Tensor, into: Sequence[torch.Tensor] = ()
    ) -> tuple[torch.Tensor, ...]:
        """The first outputs are written to `into`."""
        if isinstance(self._code, _native.Graph):
            samples = {name: x.cpu() for name, x in zip(self.inputs, inputs, strict=True)}
            self._code = self._compile(self._code, samples)
        return self._code.run(inputs, into, True, self._gpu)

    def as_function(self) -> Callable[[Tensors, Tensors], tuple[torch.Tensor, ...]]:
        """The same call for an FX graph, with no more Python than it needs."""
        if isinstance(self._code, _native.Graph):

            def measured(inputs: Tensors, into: Tensors) -> tuple[torch.Tensor, ...]:
                return self(*inputs, into=into)

            return measured

        run, gpu = self._code.run, self._gpu

        def compiled(inputs: Tensors, into: Tensors) -> tuple[torch.Tensor, ...]:
            return run(inputs, into, True, gpu)

        return compiled

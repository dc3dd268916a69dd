"""Races opweld against eager PyTorch and Inductor on the GPU, and a copy where memory limits it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from accuracy import require_accuracy, widened
from kit import Settings, race, run_cases

ROUNDS = 7
QUEUED_CALLS = 20

Call = Callable[[], list[Tensor]]
# Those of `torch.compile`.
Options = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """Each is larger than any GPU's cache, and long enough to hide the time to queue it."""

    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype = torch.bfloat16
    # Whether memory limits it, so that a copy is the ceiling.
    streams: bool = False
    # Whether it also gives the gradients of its float inputs.
    trains: bool = False
    # If so, its first input holds indices below this.
    indexes: int | None = None

    def inputs(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        inputs = [torch.randn(shape, device=device).to(self.dtype) for shape in self.shapes]
        if self.indexes:
            inputs[0] = torch.randint(self.indexes, self.shapes[0], device=device)
        return [x.requires_grad_(self.trains and x.is_floating_point()) for x in inputs]

    def call(self, function: Callable[..., Any], inputs: list[Tensor]) -> Call:
        def forward() -> list[Tensor]:
            results = function(*inputs)
            return list(results) if isinstance(results, tuple) else [results]

        if not self.trains:
            return forward
        torch.manual_seed(1)
        (y,) = forward()
        dy = torch.randn(y.shape, dtype=self.dtype, device=y.device).to(y.dtype)

        def step() -> list[Tensor]:
            (y,) = forward()
            return [y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy)]

        return step


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return functional.rms_norm(x, w.shape, w, 1e-6)


def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return functional.layer_norm(x, w.shape, w, b)


def residual_rms_norm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return rms_norm(h, w), h


def linear_gelu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, w, b))


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    is_causal = q.shape == k.shape
    return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def workloads(shrink: int) -> dict[str, Workload]:
    def rows(width: int) -> tuple[int, int]:
        return 2**27 // shrink**2 // width, width

    f32 = torch.float32
    wide, side, words = rows(4096), 4096 // shrink, 50257 // shrink
    square, gain = (side, side), (4096,)
    cache = (1, 32, 8 * side, 128)
    stream = partial(Workload, streams=True)
    return {
        "rms-norm": stream(rms_norm, [wide, gain]),
        "train-rms-norm": stream(rms_norm, [wide, gain], trains=True),
        "matmul-bf16": Workload(torch.matmul, [square, square]),
        "causal-attention": Workload(attention, [(2, 16, side // 2, 64)] * 3),
        "one-query": stream(attention, [(1, 32, 1, 128), cache, cache]),
        "train-embedding": Workload(
            functional.embedding, [(8, side), (words, 768)], f32, trains=True, indexes=words
        ),
        "layer-norm": stream(layer_norm, [rows(1024), (1024,), (1024,)], f32),
        "train-layer-norm": stream(layer_norm, [rows(128), (128,), (128,)], f32, trains=True),
        "residual-rms-norm": stream(residual_rms_norm, [wide, wide, gain]),
        "softmax": stream(lambda x: x.softmax(-1), [rows(2048)], f32),
        "long-softmax": stream(lambda x: x.softmax(-1), [rows(2**25 // shrink**2)], f32),
        "sin-cos": stream(lambda x: x.sin() * x.cos(), [wide], f32),
        "gemv": stream(torch.matmul, [(1, 2 * side), (2 * side, 8 * side)]),
        "matmul-f32": Workload(torch.matmul, [square, square], f32),
        "linear-gelu": Workload(linear_gelu, [square, square, (side,)]),
    }


def seconds(call: Callable[[], object], settings: Settings) -> float:
    count = 1 if settings.rehearses else QUEUED_CALLS
    wait = torch.get_device_module(settings.device).synchronize
    call()
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def run(workload: Workload, settings: Settings, contenders: dict[str, Options]) -> str:
    """Each contender is opweld with other options, and the one of that name is compared."""
    torch.compiler.reset()
    inputs = workload.inputs(settings.device)

    def compiled(backend: str, options: Options | None = None) -> Call:
        function = torch.compile(workload.function, backend=backend, dynamic=False, options=options)
        return workload.call(function, inputs)

    eager = workload.call(workload.function, inputs)
    exact = workload.call(workload.function, [*map(widened, inputs)])()
    calls: dict[str, Callable[[], object]] = {"eager": eager}
    for name, options in contenders.items():
        calls[name] = ours = compiled("opweld", options)
        outputs = ours()
        require_accuracy(outputs, eager(), exact)
    if not settings.is_quick:
        calls["Inductor"] = compiled("inductor")
    if workload.streams:
        # A backward pass reads the input again, and the result's gradient.
        moved = [*inputs, *outputs, *([inputs[0], outputs[0]] if workload.trains else [])]
        source = torch.ones(sum(x.nbytes for x in moved) // 8, device=settings.device)
        calls["copy"] = partial(torch.empty_like(source).copy_, source)
    timers = {name: partial(seconds, call, settings) for name, call in calls.items()}
    times = race(timers, 1 if settings.rehearses else ROUNDS)
    return f"raced {', '.join(calls)} on the CPU" if settings.rehearses else times


if __name__ == "__main__":
    own = Settings.of_process()
    chosen = workloads(shrink=32 if own.rehearses else 1)
    run_cases(own, {name: partial(run, case, own, {"opweld": {}}) for name, case in chosen.items()})

"""Checks opweld's CUDA kernels on this machine's first GPU, then races them against PyTorch.

It needs an NVIDIA driver and PyTorch, and exits with 1 if any result is wrong.
"""

import argparse
import ctypes
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from torch.nn import functional

HERE = Path(__file__).resolve().parent
Tensor = Any
Tensors = list[Tensor]

DTYPES = {"bool": torch.bool, "bf16": torch.bfloat16}
DTYPES |= {f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)}
DTYPES |= {f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
DTYPES |= {f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)}
DTYPES |= {"f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class WrongError(Exception):
    """A call failed, or gave a wrong result."""


class Runner:
    """One artifact at a time, in opweld's runtime."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.library = ctypes.CDLL(str(HERE / "runner.so"))
        for name in ("load", "prepare", "enqueue", "run"):
            getattr(self.library, f"kit_{name}").restype = ctypes.c_char_p

    def ask(self, name: str, *arguments: object) -> Any:
        reply = json.loads(getattr(self.library, f"kit_{name}")(*arguments))
        if "Err" in reply:
            raise WrongError(reply["Err"])
        return reply["Ok"]

    def load(self, artifact: bytes) -> None:
        description = self.ask("load", artifact, ctypes.c_size_t(len(artifact)))
        self.target: str = description["target"]
        self.inputs: dict[str, str] = dict(description["inputs"])
        self.outputs: dict[str, str] = dict(description["outputs"])

    def bind(self, inputs: Tensors) -> Callable[[], Tensors]:
        """A call that writes the same outputs each time, and does not wait for them."""
        types = json.dumps([(DTYPE_NAMES[x.dtype], x.shape) for x in inputs]).encode()
        outputs = [
            torch.empty(shape, dtype=DTYPES[dtype], device=self.device)
            for shape, dtype in zip(self.ask("prepare", types), self.outputs.values(), strict=True)
        ]
        # So that an element which is never written cannot be right by chance.
        for output in outputs:
            output.view(-1).view(torch.uint8).fill_(0x55)
        tensors = [x.to(self.device) for x in inputs] + outputs
        addresses = (ctypes.c_uint64 * len(tensors))(*(x.data_ptr() for x in tensors))
        request: tuple[Any, ...] = ("run", addresses)
        if self.device == "cuda":
            stream = ctypes.c_size_t(torch.cuda.current_stream().cuda_stream)
            request = ("enqueue", addresses, stream)

        def call() -> Tensors:
            self.ask(*request)
            return tensors[len(inputs) :]

        return call


def relative_error(found: Tensor, expected: Tensor) -> float:
    """In the L2 norm. It is infinite if NaNs or infinities differ."""
    found, expected = found.to(expected.device, torch.float64), expected.double()
    finite = found.isfinite() & expected.isfinite()
    if not (finite | (found == expected) | (found.isnan() & expected.isnan())).all():
        return math.inf
    found, expected = found[finite], expected[finite]
    if torch.equal(found, expected):
        return 0.0
    scale = torch.maximum(found.abs().max(), expected.abs().max())
    return float((found / scale - expected / scale).norm() / (expected / scale).norm())


def require(name: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    """Of integers and FP8 codes, `tolerance` is the share that may differ."""
    if found.shape != expected.shape:
        raise WrongError(f"{name} has the shape {found.shape}, not {expected.shape}")
    if not expected.is_floating_point() or expected.itemsize == 1:
        # As text, every NaN is the same and the two zeros are not.
        pairs = zip(found.cpu().flatten().tolist(), expected.flatten().tolist(), strict=True)
        wrong = sum(str(ours) != str(theirs) for ours, theirs in pairs)
        if wrong > math.ceil(tolerance * found.numel()):
            raise WrongError(f"{name} differs in {wrong} of {found.numel()} elements")
    elif not (error := relative_error(found, expected)) <= tolerance:
        raise WrongError(f"{name} has a relative error of {error:.1e}, above {tolerance:.1e}")


def read_golden(data: bytes) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The tensors of a safetensors file, and the tolerances in its metadata."""
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    tolerances = json.loads(entries.pop("__metadata__")["opweld.golden"])["tolerances"]

    def tensor(dtype: str, shape: list[int], data_offsets: list[int]) -> Tensor:
        raw = bytearray(data[start + data_offsets[0] : start + data_offsets[1]])
        kind = DTYPES[dtype.lower().replace("_", "")]
        return (torch.frombuffer(raw, dtype=kind) if raw else torch.empty(0, dtype=kind)).view(
            shape
        )

    return {name: tensor(**entry) for name, entry in entries.items()}, tolerances


def check_golden(runner: Runner, cases: ZipFile, name: str) -> str:
    runner.load(cases.read(f"goldens/{name}.owa"))
    tensors, tolerances = read_golden(cases.read(f"goldens/{name}.safetensors"))
    numbers = sorted({key.split("/")[0] for key in tensors} - {"weights"})
    for number in numbers:
        results = runner.bind([tensors[f"{number}/inputs/{port}"] for port in runner.inputs])()
        for port, found in zip(runner.outputs, results, strict=True):
            key = f"{number}/outputs/{port}"
            require(key, found, tensors[key], tolerances.get(key, 0.0))
    return f"{len(numbers)} cases on {runner.target}"


@dataclass(frozen=True)
class Workload:
    """Each is larger than any GPU's cache, and long enough to hide the time to queue it."""

    graph: str
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    # Whether memory limits it, so that a copy is the ceiling.
    streams: bool = False

    @property
    def name(self) -> str:
        return f"{self.graph}-{'x'.join(map(str, self.shapes[0]))}"


def workloads(shrink: int) -> Iterator[Workload]:
    def rms_norm(x: Tensor, w: Tensor) -> Tensor:
        return functional.rms_norm(x, w.shape, w, 1e-6)

    def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return functional.layer_norm(x, w.shape, w, b)

    def residual(x: Tensor, r: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        h = x + r
        return rms_norm(h, w), h

    def linear_gelu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return functional.gelu(functional.linear(x, w) + b)

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def rows(width: int) -> tuple[int, int]:
        return 2**27 // shrink**2 // width, width

    wide, side = rows(4096), 4096 // shrink
    yield Workload("rms_norm", rms_norm, [wide, (4096,)], streams=True)
    yield Workload("residual_rms_norm", residual, [wide, wide, (4096,)], streams=True)
    yield Workload("layer_norm", layer_norm, [rows(1024), (1024,), (1024,)], streams=True)
    yield Workload("softmax", lambda x: x.softmax(-1), [rows(2048)], streams=True)
    yield Workload("grad_rms_norm", rms_norm, [wide, (4096,), wide], streams=True)
    narrow = [rows(128), (128,), (128,), rows(128)]
    yield Workload("grad_layer_norm", layer_norm, narrow, streams=True)
    yield Workload("matmul_bf16", torch.matmul, [(side, side)] * 2)
    yield Workload("matmul_bf16", torch.matmul, [(1, 2 * side), (2 * side, 8 * side)], streams=True)
    yield Workload("matmul_f32", torch.matmul, [(side, side)] * 2)
    yield Workload("linear_gelu", linear_gelu, [(side, side), (side, side), (side,)])
    yield Workload("causal_attention", attention, [(2, 16, side // 2, 64)] * 3)


def peer(
    workload: Workload, function: Callable[..., Any], inputs: Tensors
) -> Callable[[], Tensors]:
    """A graph named `grad_` takes its output's gradient last, and also gives its inputs'."""
    if workload.graph.startswith("grad_"):
        leaves = [x.detach().requires_grad_() for x in inputs[:-1]]

        def with_gradients() -> Tensors:
            result = function(*leaves)
            return [result.detach(), *torch.autograd.grad(result, leaves, inputs[-1])]

        return with_gradients

    def forward() -> Tensors:
        results = function(*inputs)
        return list(results) if isinstance(results, tuple) else [results]

    return forward


def seconds(calls: dict[str, Callable[[], object]], device: str) -> dict[str, float]:
    """The median of rounds that the contenders take in turn, each a queue of calls."""
    rounds, queued = (9, 30) if device == "cuda" else (1, 1)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def once(call: Callable[[], object]) -> float:
        call()
        wait()
        start = time.perf_counter()
        for _ in range(queued):
            call()
        wait()
        return (time.perf_counter() - start) / queued

    times = [{name: once(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(taken[name] for taken in times) for name in calls}


def race(runner: Runner, cases: ZipFile, workload: Workload) -> str:
    runner.load(cases.read(f"workloads/{workload.graph}.owa"))
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = [
        torch.randn(shape, dtype=DTYPES[dtype], device=runner.device)
        for shape, dtype in zip(workload.shapes, runner.inputs.values(), strict=True)
    ]
    ours, eager = runner.bind(inputs), peer(workload, workload.function, inputs)
    exact = peer(workload, workload.function, [x.double() for x in inputs])()
    outputs = ours()
    for port, found, usual, expected in zip(runner.outputs, outputs, eager(), exact, strict=True):
        require(port, found, expected, max(1e-5, 2 * relative_error(usual, expected)))
    del exact

    inductor = peer(workload, torch.compile(workload.function, dynamic=False), inputs)
    calls: dict[str, Callable[[], object]] = {"opweld": ours, "eager": eager, "Inductor": inductor}
    if workload.streams:
        half = sum(x.nbytes for x in inputs + outputs) // 2
        source, target = (torch.ones(half, dtype=torch.uint8, device=runner.device) for _ in "st")
        calls["copy"] = lambda: target.copy_(source)
    times = seconds(calls, runner.device)
    if runner.device != "cuda":
        return f"raced {', '.join(times)}"
    own = times.pop("opweld")
    shares = (f"{name} {1e6 * taken:.0f} us ({taken / own:.0%})" for name, taken in times.items())
    return f"opweld {1e6 * own:.0f} us; {', '.join(shares)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="the names to run")
    parser.add_argument("--no-race", action="store_true", help="check the goldens alone")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="keep PyTorch on the CPU, with small workloads, and print no times",
    )
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        parser.exit(1, "PyTorch sees no GPU: install an NVIDIA driver, and PyTorch for CUDA.\n")
    runner, cases = Runner("cpu" if args.rehearse else "cuda"), ZipFile(HERE / "cases.zip")
    print("a rehearsal" if args.rehearse else torch.cuda.get_device_name(), torch.__version__)
    print("A percentage is opweld's speed as a share of the other's.")

    names = [Path(name).stem for name in cases.namelist() if name.endswith(".safetensors")]
    jobs: list[tuple[str, Callable[..., str], object]] = [(n, check_golden, n) for n in names]
    if not args.no_race:
        jobs += [(w.name, race, w) for w in workloads(shrink=32 if args.rehearse else 1)]
    jobs = [job for job in jobs if fnmatch(job[0], args.only)]
    if not jobs:
        parser.exit(1, f"No case matches {args.only}.\n")
    failures = 0
    for name, job, subject in jobs:
        try:
            print(f"ok    {name:36}{job(runner, cases, subject)}", flush=True)
        except (WrongError, RuntimeError) as error:
            print(f"FAIL  {name:36}{error}", flush=True)
            failures += 1
    runner.library.kit_unload()
    print(f"{len(jobs) - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

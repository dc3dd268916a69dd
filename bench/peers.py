"""opweld and its peers, each set up as its best users would.

As a script, `peers.py NAME WORKLOAD MODEL FOLDER` is one contender's process. It prints its `Start`
as JSON. Then for each number of seconds that it reads, it prints the median time of a call in ms.
"""

import importlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common import THREADS, Array, load_arrays, worst_error
from entries import Entry
from training import STEPS

# Runs the workload once, and gives its outputs.
Call = Callable[[], Any]

# An allocator that keeps large blocks instead of faulting them in at every call.
KEEP_MEMORY = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(1 << 32))
PYTORCH_ENVIRONMENT = {
    "OMP_NUM_THREADS": str(THREADS),
    "OMP_PROC_BIND": "true",
    "TORCHINDUCTOR_FREEZING": "1",
    # A pool of compile workers would outlive the compilation.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    **KEEP_MEMORY,
}

# What OpenVINO calls each precision that is raced, and how a contender's process is told.
OPENVINO_HINTS = {"fp32": "f32", "bf32": "bf16"}
PRECISION_VARIABLE = "RACE_PRECISION"


@dataclass(frozen=True)
class Start:
    """A contender up to its first result. The times leave out starting Python and importing."""

    error: float
    seconds: float
    peak_mb: float
    # Of opweld alone.
    compile_seconds: float


def precision() -> str:
    return os.environ.get(PRECISION_VARIABLE, "fp32")


def restart_as_pytorch_prefers() -> None:
    """The allocator and OpenMP read their settings only as a process starts."""
    if not PYTORCH_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | PYTORCH_ENVIRONMENT)


def opweld_module(entry: Entry, *, exact: bool = False) -> Call:
    """Like ONNX Runtime and OpenVINO below, it writes each call's outputs to the same memory."""
    import opweld

    inputs, outputs = load_arrays(entry.inputs), load_arrays(entry.expected)
    if entry.model.suffix == ".owa":
        module = opweld.load(entry.model, threads=THREADS)
    else:
        symbols = ("batch_size", "sequence_length")
        sizes = dict(zip(symbols, inputs["input_ids"].shape, strict=True)) if exact else {}
        module = opweld.compile(entry.model, precision=precision(), dim=sizes, threads=THREADS)
    arguments = [inputs[name] for name in module.inputs]
    kept: dict[str, Array] = {}

    # Later calls write to the first one's arrays, which are aligned, as OpenVINO's own are.
    def call() -> Any:
        results = module.run_into(kept, *arguments)
        if not kept:
            kept.update(zip(outputs, arrays(results), strict=True))
        return results

    return call


def pytorch(entry: Entry, *, compiled: bool) -> Call:
    import torch

    import workloads

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    case = workloads.build(entry.name)
    module = torch.compile(case.module, dynamic=False) if compiled else case.module
    return partial(module, *case.inputs.values())


def onnx_runtime(entry: Entry) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    first, *others = sorted(os.sched_getaffinity(0))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.inter_op_num_threads = 1
    # It binds only its own threads, and numbers CPUs from 1.
    affinities = ";".join(str(cpu + 1) for cpu in others)
    options.add_session_config_entry("session.intra_op_thread_affinities", affinities)
    session = onnxruntime.InferenceSession(entry.model, options, ["CPUExecutionProvider"])
    os.sched_setaffinity(0, [first])

    inputs, outputs = load_arrays(entry.inputs), load_arrays(entry.expected)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        array.fill(np.nan)
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    # The binding borrows the arrays, which this function keeps alive.
    def call(_borrowed: object = inputs, results: object = tuple(outputs.values())) -> object:
        session.run_with_iobinding(binding)
        return results

    return call


def open_vino(entry: Entry) -> Call:
    import openvino

    inputs = load_arrays(entry.inputs)
    core = openvino.Core()
    model = core.read_model(entry.model)
    model.reshape({name: array.shape for name, array in inputs.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": OPENVINO_HINTS[precision()],
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": True,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    for name, array in inputs.items():
        request.get_tensor(name).data[...] = array
    return lambda: request.infer(share_outputs=True).to_tuple()


PEERS: dict[str, Callable[[Entry], Call]] = {
    "eager": partial(pytorch, compiled=False),
    "inductor": partial(pytorch, compiled=True),
    "onnxruntime": onnx_runtime,
    "openvino": open_vino,
}
PYTORCH_PEERS = ("eager", "inductor")
# `warm` finds the cache filled, `saved` is given an artifact, and `exact` has no symbolic size.
OPWELDS: dict[str, Callable[[Entry], Call]] = {
    "opweld": opweld_module,
    "opweld-warm": opweld_module,
    "opweld-saved": opweld_module,
    "opweld-exact": partial(opweld_module, exact=True),
}


def package(name: str) -> str:
    return "torch" if name in PYTORCH_PEERS else name.partition("-")[0]


def median_ms(call: Call, seconds: float) -> float:
    """Times whole calls, at least three, as `opweld bench` does."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


def peak_mb() -> float:
    """`getrusage` would start from the size of the parent process."""
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found, "Linux reports it"
    return int(found[1]) * 1024 / 1e6


def array(result: Any) -> Array:
    """A list counts as one vector, since a gradient that is zero but for rounding has no digits."""
    if isinstance(result, list):
        return np.concatenate([array(part).ravel() for part in result])
    return result if isinstance(result, np.ndarray) else result.detach().double().numpy()


def arrays(results: Any) -> list[Array]:
    return [array(result) for result in (results if isinstance(results, tuple) else [results])]


def start(name: str, entry: Entry) -> tuple[Call, Start]:
    # Where its telemetry package cannot be imported, OpenVINO sends nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    library = importlib.import_module(package(name))
    step, started = STEPS.get(entry.name), time.perf_counter()
    call = step.build(None if name == "eager" else name) if step else (PEERS | OPWELDS)[name](entry)
    results = call()
    seconds, peak = time.perf_counter() - started, peak_mb()
    compiling = library.stats()["compile_seconds"] if name in OPWELDS else 0.0
    expected = step.build(None, exact=True)() if step else (*load_arrays(entry.expected).values(),)
    return call, Start(worst_error(arrays(results), arrays(expected)), seconds, peak, compiling)


def serve(name: str, entry: Entry) -> None:
    # Whatever the frameworks print goes to stderr, so that stdout carries only answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    call, report = start(name, entry)
    print(json.dumps(asdict(report)), file=answers)
    for seconds in map(float, sys.stdin):
        median_ms(call, seconds / 4)
        print(median_ms(call, seconds), file=answers)


if __name__ == "__main__":
    serve(sys.argv[1], Entry(sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])))

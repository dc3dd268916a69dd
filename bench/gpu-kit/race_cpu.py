"""The race's workloads that need no download, on 1, 4 and 16 threads, against the peers found."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import opweld
import torch
from torch._inductor import config

import workloads
from accuracy import relative_error
from kit import Case, Settings, race, run_cases

THREADS = (1, 4, 16)
DOWNLOADED = ("minilm", "distilgpt2", "smollm2", "resnet18", "other-")

ROUNDS = 3
TURN_SECONDS = 0.1
# Long enough for the threads of the last contender to stop spinning.
PAUSE_SECONDS = 0.03

# As in the race.
TOLERANCE = 1e-4

Call = Callable[[], Any]


class Subject:
    """One workload, with what its runs on each number of threads share."""

    def __init__(self, name: str) -> None:
        self.case = workloads.build(name)
        self.arguments = tuple(self.case.inputs.values())
        self.arrays = {port: x.numpy() for port, x in self.case.inputs.items()}
        self.folder = tempfile.TemporaryDirectory()
        self.model = Path(self.folder.name, "model.onnx")
        names = [*self.case.inputs]
        torch.onnx.export(
            self.case.module, self.arguments, self.model, input_names=names, dynamo=False
        )
        torch.compiler.reset()
        self.by_inductor = torch.compile(self.case.module, dynamic=False)

    def opweld(self, threads: int) -> Call:
        module = opweld.compile(self.model, threads=threads, differentiable=False)
        kept = dict(zip(module.outputs, as_tuple(module(**self.arrays)), strict=True))
        return partial(module.run_into, kept, *self.arrays.values())

    def eager(self, _: int) -> Call:
        return partial(self.case.module, *self.arguments)

    def inductor(self, _: int) -> Call:
        return partial(self.by_inductor, *self.arguments)

    def onnxruntime(self, threads: int) -> Call:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(self.model, options, ["CPUExecutionProvider"])
        return lambda: tuple(session.run(None, self.arrays))

    def openvino(self, threads: int) -> Call:
        # Where its telemetry package cannot be imported, OpenVINO sends nothing.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        request = openvino.Core().compile_model(self.model, "CPU", settings).create_infer_request()
        return lambda: request.infer(self.arrays, share_inputs=True, share_outputs=True).to_tuple()


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


@lru_cache(maxsize=1)
def subject(name: str) -> Subject:
    return Subject(name)


def seconds(call: Call) -> float:
    time.sleep(PAUSE_SECONDS)
    call()
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run(name: str, threads: int, settings: Settings) -> str:
    torch.set_num_threads(threads)
    own = subject(name)
    contenders = ["opweld", "eager", *filter(find_spec, ["onnxruntime", "openvino"])]
    # Inductor compiles again for each number of threads, and there is time for only one.
    if threads == THREADS[-1] and not settings.is_quick:
        contenders.append("inductor")
    calls = {contender: getattr(own, contender)(threads) for contender in contenders}

    expected = as_tuple(calls["eager"]())
    for found, wanted in zip(as_tuple(calls["opweld"]()), expected, strict=True):
        error = relative_error(torch.from_numpy(found), wanted)
        if not error <= TOLERANCE:
            raise AssertionError(f"it is {error:.1e} from eager's result")
    timers = {contender: partial(seconds, call) for contender, call in calls.items()}
    times = race(timers, 1 if settings.rehearses else ROUNDS)
    return f"raced {', '.join(calls)}" if settings.rehearses else times


def cases(settings: Settings) -> dict[str, Case]:
    return {
        f"{name}, {threads} threads": partial(run, name, threads, settings)
        for name in workloads.WORKLOADS
        if not name.startswith(DOWNLOADED)
        for threads in THREADS
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    config.freezing = True
    process = Settings.of_process()
    run_cases(process, cases(process))

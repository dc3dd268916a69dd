"""Checks published ONNX files against ONNX Runtime, and times both side by side.

Each is compiled once, with no option, saved, and loaded again to serve all its sizes.
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import common
import peers
from common import THREADS, Array, Arrays
from onnx_zoo import MODELS, path_of


@dataclass(frozen=True)
class Result:
    compile_seconds: float
    error: float
    peer_ms: float
    own_ms: float


def session_of(path: Path | bytes, *, exact: bool = False) -> Any:
    """With `exact`, int8 sums do not saturate on any CPU, and nothing is fused into them."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def cut_at(tensor: str, path: Path, cut: Path) -> None:
    """Writes the model with an input `given` in place of `tensor`."""
    import onnx

    model = onnx.load(path)
    for node in model.graph.node:
        node.input[:] = ["given" if name == tensor else name for name in node.input]
    ty = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None] * 3)
    model.graph.input.append(onnx.helper.make_value_info("given", ty))
    onnx.save(model, cut)


def value_of(tensor: str, path: Path, inputs: Arrays) -> Array:
    import onnx

    model = onnx.load(path)
    model.graph.output.append(onnx.ValueInfoProto(name=tensor))
    value: Array = session_of(model.SerializeToString()).run([tensor], inputs)[0]
    return value


def worst_error(name: str, module: Any, calls: list[Arrays]) -> float:
    import opweld

    path = path_of(name)
    if tensor := MODELS[name].chaotic:
        calls = [{**inputs, "given": value_of(tensor, path, inputs)} for inputs in calls]
        cut = path.with_name("cut.onnx")
        cut_at(tensor, path, cut)
        path = cut
        module = opweld.compile(cut, differentiable=False)
    oracle = session_of(path, exact=True)
    return max(
        common.worst_error(peers.arrays(module(**inputs)), oracle.run(None, inputs))
        for inputs in calls
    )


def measure(name: str, rounds: int, seconds: float) -> Result:
    import opweld

    path = path_of(name)
    started = time.perf_counter()
    compiled = opweld.compile(path, no_cache=True, differentiable=False)
    compile_seconds = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(Path(folder, "model.owa"))
        module = opweld.load(Path(folder, "model.owa"), threads=THREADS)
    del compiled

    calls = MODELS[name].calls()
    error = worst_error(name, module, calls)

    contenders = [partial(session_of(path).run, None, calls[0]), partial(module, **calls[0])]
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for own, call in zip(times, contenders, strict=True):
            # The other's threads spin for a while after its last call.
            time.sleep(0.1)
            own.append(peers.median_ms(call, seconds))
    return Result(compile_seconds, error, *map(statistics.median, times))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=["*"], help=f"patterns for any of {', '.join(MODELS)}")
    add("--rounds", type=int, default=3, help="how many turns each takes")
    add("--seconds", type=float, default=0.5, help="the length of a turn")
    options = parser.parse_args()
    common.keep_to_two_cores()
    names = [name for name in MODELS if any(fnmatch(name, own) for own in options.models)]

    print(f"{common.processor()}, {THREADS} threads\n")
    print("| Model | Compile, s | Error | ONNX Runtime, ms | opweld, ms | Speed-up |")
    print("| --- | --: | --: | --: | --: | --: |")
    speed_ups, wrong = [], []
    for name in names:
        result = measure(name, options.rounds, options.seconds)
        speed_up = result.peer_ms / result.own_ms
        print(
            f"| {name} | {result.compile_seconds:.1f} | {result.error:.0e} | {result.peer_ms:.3g}"
            f" | {result.own_ms:.3g} | {speed_up:.2f} |",
            flush=True,
        )
        if not MODELS[name].is_quantised:
            speed_ups.append(speed_up)
        if result.error > MODELS[name].tolerance:
            wrong.append(name)
    mean = statistics.geometric_mean(speed_ups) if speed_ups else math.nan
    print(f"\nThe geometric mean of the float models' speed-ups is {mean:.2f}.")
    for name in wrong:
        print(f"{name}: expected an error of at most {MODELS[name].tolerance}", file=sys.stderr)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())

"""Checks one artifact of Xenova/all-MiniLM-L6-v2 against ONNX Runtime at many sizes.

It also reports the launches, the compile time and the peak memory of a run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
from common import TARGET, THREADS, ContenderError

TOLERANCE = 1e-5
# Both sides of the edges of vectors and tiles, up to the longest input that the model takes.
LENGTHS = [1, 2, 3, 7, 15, 16, 17, 31, 33, 63, 64, 65, 100, 127, 128, 129, 255, 257, 384, 511, 512]
SIZES = [(batch, length) for batch in (1, 2) for length in LENGTHS]
SIZES += [(3, 1), (3, 47), (5, 19), (7, 77), (8, 128), (13, 5), (32, 24)]


def compile_seconds(opweld: Path, model: Path, artifact: Path) -> float:
    """The whole command: starting, importing, compiling and writing."""
    started = time.perf_counter()
    common.output_of(opweld, "compile", model, "--no-cache", "-o", artifact)
    return time.perf_counter() - started


def run(opweld: Path, artifact: Path, inputs: common.Arrays) -> tuple[common.Arrays, int]:
    """The outputs, and the peak resident bytes of the process."""
    given, result = artifact.with_name("inputs.npz"), artifact.with_name("outputs.npz")
    common.save_arrays(given, inputs)
    command = [opweld, "run", artifact, "--inputs", given, "--out", result, "--threads", THREADS]
    process = subprocess.Popen([*map(str, command)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise ContenderError(f"opweld run ended with {process.returncode}")
    return common.load_arrays(result), usage.ru_maxrss * 1024


def errors(opweld: Path, model: Path, artifact: Path) -> dict[str, float]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def error(inputs: common.Arrays) -> float:
        outputs, _ = run(opweld, artifact, inputs)
        return common.worst_error(outputs.values(), session.run(None, inputs))

    return {
        f"{batch}x{length}{note}": error(common.minilm_inputs(batch, length, padded=bool(note)))
        for batch, length in SIZES
        for note in ("", ", padded")
    }


def check(opweld: Path, model: Path, artifact: Path) -> bool:
    seconds = min(compile_seconds(opweld, model, artifact) for _ in range(3))
    plan = common.json_of(opweld, "explain", model, "--json")
    # A child's peak starts at its parent's size, so this comes before ONNX Runtime is loaded.
    _, peak = run(opweld, artifact, common.minilm_inputs(8, 128, padded=True))
    size = artifact.stat().st_size
    by_size = errors(opweld, model, artifact)
    worst = max(by_size, key=by_size.__getitem__)

    print("| Measure | Result |\n| --- | --- |")
    print(f"| Worst relative L2 error of {len(by_size)} calls | {by_size[worst]:.1e} at {worst} |")
    print(f"| Launches | {len(plan['launches'])}, of {plan['kernels']} kernels |")
    print(f"| `opweld compile`, uncached, best of 3 | {seconds:.2f} s |")
    print(f"| Artifact | {size / 1e6:.1f} MB |")
    print(f"| Peak resident memory of `opweld run` at 8x128 | {peak / 1e6:.1f} MB |")
    for name, error in by_size.items():
        if error > TOLERANCE:
            print(f"{name}: expected at most {TOLERANCE}, but found {error:.1e}", file=sys.stderr)
    return by_size[worst] <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--minilm", type=Path, help="a copy of the published MiniLM file (it is downloaded)")
    add("--opweld", type=Path, default=TARGET / "release/opweld", help="the binary to check")
    options = parser.parse_args()
    common.keep_to_two_cores()
    try:
        model = common.published_minilm(options.minilm)
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(0 if check(options.opweld, model, Path(scratch, "minilm.owa")) else 1)
    except (ContenderError, OSError) as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()

"""What the benchmarks share. Nothing here imports a framework."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]

THREADS = 2
ROOT = Path(__file__).resolve().parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
OPWELD = (sys.executable, "-m", "opweld")


class ContenderError(Exception):
    """A contender could not give a result, or gave a wrong one."""


def keep_to_two_cores() -> None:
    """Confine this process and its children to the same cores, avoiding sibling hyperthreads."""

    def siblings(cpu: int) -> str:
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return path.read_text() if path.exists() else str(cpu)

    allowed = sorted(os.sched_getaffinity(0))
    cores = sorted({siblings(cpu): cpu for cpu in reversed(allowed)}.values())
    if len(allowed) < THREADS:
        raise SystemExit(f"expected {THREADS} CPUs to run on, but found {len(allowed)}")
    os.sched_setaffinity(0, (cores if len(cores) >= THREADS else allowed)[:THREADS])


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, "an unnamed processor")


def load_arrays(path: Path) -> Arrays:
    """The arrays of an .npz file, each starting on a cache line, as a framework's tensors do."""

    def aligned(array: Array) -> Array:
        memory = np.empty(array.nbytes + 64, np.uint8)
        start = -memory.ctypes.data % 64
        copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    with np.load(path) as arrays:
        return {name: aligned(arrays[name]) for name in arrays}


def save_arrays(path: Path, arrays: Arrays) -> None:
    np.savez(path, allow_pickle=False, **arrays)


def worst_error(found: Iterable[Array], expected: Iterable[Array]) -> float:
    """The largest relative L2 error among the outputs: infinite for a NaN or a wrong shape."""

    def error(found: Array, expected: Array) -> float:
        if found.shape != expected.shape or not np.isfinite(found).all():
            return math.inf
        wide = expected.astype(np.float64)
        return float(np.linalg.norm(found - wide) / np.linalg.norm(wide))

    return max(error(*pair) for pair in zip(found, expected, strict=True))


def output_of(*command: object) -> str:
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise ContenderError(
            result.stderr.strip() or f"{command[0]} ended with {result.returncode}"
        )
    return result.stdout


def json_of(*command: object) -> Any:
    return json.loads(output_of(*command))


def published_minilm(path: Path | None) -> Path:
    """The ONNX file of Xenova/all-MiniLM-L6-v2, whose batch size and length are symbolic."""
    if path:
        return path.resolve()
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def minilm_inputs(batch: int, length: int, *, padded: bool) -> Arrays:
    """Seeded tokens. With `padded`, each row keeps a random number of them, and at least one."""
    generator = np.random.default_rng([batch, length])
    kept = generator.integers(1 if padded else length, length + 1, (batch, 1))
    mask = (np.arange(length) < kept).astype(np.int64)
    return {
        "input_ids": generator.integers(1000, 30000, (batch, length)) * mask,
        "attention_mask": mask,
        "token_type_ids": generator.integers(0, 2, (batch, length)) * mask,
    }

"""Runs the node tests of the `onnx` package through the `opweld` command.

Every case whose tensors have NumPy's dtypes must give its expected values, at its own tolerances,
or be refused at import, and 95% must pass. A case in `disputes.py` does not count as passed, and
must give the values that are derived there. Those that expect NumPy's random draws are left out.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.backend.test.case.node import collect_testcases

from disputes import DISPUTES

REQUIRED_SHARE = 0.95
RANDOM_DRAWS = ("test_bernoulli*", "test_training_dropout", "test_training_dropout_[dm]*")

Arrays = dict[str, NDArray[Any]]


class Outcome(Enum):
    PASSED = "passed"
    REFUSED = "refused"
    DISPUTED = "disputed"
    WRONG = "wrong"


@dataclass(frozen=True)
class Case:
    name: str
    model: Any
    inputs: Arrays
    expected: Arrays
    rtol: float
    atol: float


def arrays(ports: Any, values: Any) -> Arrays | None:
    """None if a value is no tensor, or has a dtype that NumPy itself lacks."""
    named = {}
    for port, value in zip(ports, values, strict=True):
        if isinstance(value, onnx.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        if (
            not isinstance(value, np.ndarray | np.generic)
            or value.dtype.char not in "?bBhHiIlLqQefd"
        ):
            return None
        named[port.name] = np.asarray(value)
    return named


def cases() -> list[Case]:
    # Some cases overflow or divide by zero on purpose as they compute what they expect.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases(None)
    found = []
    for test in tests:
        if any(fnmatch(test.name, pattern) for pattern in RANDOM_DRAWS):
            continue
        for given, wanted in test.data_sets:
            graph = test.model.graph
            inputs, expected = arrays(graph.input, given), arrays(graph.output, wanted)
            if inputs is not None and expected is not None:
                found.append(Case(test.name, test.model, inputs, expected, test.rtol, test.atol))
    return found


def difference(case: Case, found: Arrays, wanted: Arrays) -> str | None:
    for name, expected in wanted.items():
        actual = found[name]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        if expected.dtype.kind == "f":
            close = np.isclose(actual, expected, case.rtol, case.atol, equal_nan=True)
        else:
            close = actual == expected
        if not close.all():
            first = tuple(np.argwhere(~close)[0].tolist())
            return (
                f"{np.count_nonzero(~close)} of {close.size} elements of {name} differ; "
                f"{first} is {actual[first]}, not {expected[first]}"
            )
    return None


def run(case: Case, command: list[str]) -> tuple[Outcome, str]:
    with tempfile.TemporaryDirectory() as folder:
        model, inputs, outputs = (Path(folder, name) for name in ["m.onnx", "in.npz", "out.npz"])
        model.write_bytes(case.model.SerializeToString())
        np.savez(inputs, allow_pickle=False, **case.inputs)
        arguments = [*command, str(model), "--inputs", str(inputs), "--out", str(outputs)]
        process = subprocess.run(arguments, capture_output=True, text=True, check=False)
        if process.returncode != 0:
            # Only the importer's errors start with the model's path.
            _, path, reason = " ".join(process.stderr.split()).partition(f"{model}: ")
            if process.returncode == 1 and path:
                return Outcome.REFUSED, reason
            return Outcome.WRONG, f"exit status {process.returncode}: {process.stderr.strip()}"
        with np.load(outputs) as archive:
            return judge(case, dict(archive))


def judge(case: Case, found: Arrays) -> tuple[Outcome, str]:
    problem = difference(case, found, case.expected)
    if problem is None:
        return Outcome.PASSED, ""
    if derive := DISPUTES.get(case.name):
        derived = dict(zip(case.expected, derive(case.model, case.inputs), strict=True))
        if difference(case, found, derived) is None:
            return Outcome.DISPUTED, problem
    return Outcome.WRONG, problem


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `opweld run`."
    )
    parser.add_argument("opweld", help="the command to test")
    parser.add_argument("--cases", default="*", help="a pattern for the names of the cases")
    options, rest = parser.parse_known_args()

    chosen = [case for case in cases() if fnmatch(case.name, options.cases)]
    command = [options.opweld, "run", *rest]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda case: run(case, command), chosen))

    for case, (outcome, detail) in zip(chosen, results, strict=True):
        if outcome != Outcome.PASSED:
            print(f"{outcome.value:8} {case.name}: {detail}")
    counts = Counter(outcome for outcome, _ in results)
    tally = ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome)
    print(f"onnx {onnx.__version__}, {counts.total()} cases: {tally}")

    is_enough = counts[Outcome.PASSED] >= max(1, REQUIRED_SHARE * counts.total())
    return 0 if is_enough and not counts[Outcome.WRONG] else 1


if __name__ == "__main__":
    sys.exit(main())

"""The stages that run `opweld check` on the GPU: goldens, random graphs and the sanitizer."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from opweld import _native

from kit import HERE, Case, Settings, SkippedError, run_cases

# Several blocks for most kernels, with every axis ending inside a tile.
RAGGED_SIZES = ("--dim", "a=37", "--dim", "b=67")

# The emulator would take an hour over them all.
REHEARSED_GRAPHS = 40


def check(graph: Path, target: str, *options: str) -> str | None:
    """What the command has printed, if it failed. It runs in this process, to save starting one."""
    with tempfile.TemporaryFile("w+") as output:
        own = [os.dup(1), os.dup(2)]
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        passed = _native.command(["opweld", "check", str(graph), "--target", target, *options])
        for stream, copy in enumerate(own, start=1):
            os.dup2(copy, stream)
            os.close(copy)
        output.seek(0)
        printed = output.read()
    print(printed, flush=True)
    if passed:
        return None
    return printed[printed.find("FAIL") :] if "FAIL" in printed else printed


def check_golden(graph: Path, target: str) -> None:
    if failure := check(graph, target):
        raise AssertionError(failure)


def check_random(graph: Path, target: str, options: tuple[str, ...]) -> None:
    failure = check(graph, target, *options)
    if failure and check(graph, "cpu", *options):
        raise SkippedError("it fails on the CPU too, with these inputs")
    if failure:
        raise AssertionError(failure)


def check_on_hopper(settings: Settings, graph: Path) -> None:
    if not settings.has_hopper():
        raise SkippedError("only sm_90 runs code for sm_90a")
    check_golden(graph, "cuda:sm_90a")


def cases(settings: Settings) -> dict[str, Case]:
    if settings.stage == "hopper":
        graphs = sorted(HERE.glob("hopper/*.ow"))
        return {graph.stem: partial(check_on_hopper, settings, graph) for graph in graphs}
    target = _native.cuda_target(settings.capability()) or sys.exit("opweld serves no GPU this old")
    if settings.stage == "random":
        graphs = sorted(HERE.glob("random/*.ow"))[
            : REHEARSED_GRAPHS if settings.rehearses else None
        ]
        # Every other pair has its sizes fixed.
        sizes = [RAGGED_SIZES if number // 2 % 2 else () for number in range(len(graphs))]
        return {
            graph.stem: partial(check_random, graph, target, options)
            for graph, options in zip(graphs, sizes, strict=True)
        }
    graphs = sorted(HERE.glob("goldens/*.ow"))
    if settings.stage == "sanitizer":
        # It is slow, so what it has time for should come from all over the alphabet.
        graphs = [graph for start in range(8) for graph in graphs[start::8]]
        graphs = graphs[: REHEARSED_GRAPHS // 4 if settings.rehearses else None]
    return {graph.stem: partial(check_golden, graph, target) for graph in graphs}


if __name__ == "__main__":
    own = Settings.of_process()
    run_cases(own, cases(own))

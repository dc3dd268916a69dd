"""Races opweld against its peers, and prints a Markdown table.

Each contender has its own Python process and two threads. Once its result has been checked, it
takes turns with the others over several rounds, and its figure is the lowest of its rounds'
medians. The machine's ceilings are measured in the same rounds.
"""

import argparse
import fnmatch
import math
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import peers
from common import (
    OPWELD,
    ROOT,
    TARGET,
    THREADS,
    ContenderError,
    json_of,
    keep_to_two_cores,
    output_of,
    processor,
)
from contenders import Contender
from entries import PUBLISHED, Entry, prepare
from peers import PEERS, PYTORCH_PEERS
from results import Race, Result, digits
from training import STEPS
from workloads import WORKLOADS

# Wide enough for two implementations of a deep model, and too narrow for the next precision down.
TOLERANCES = {"fp32": 1e-4, "bf32": 5e-2}
CEILINGS = ("cargo", "bench", "--quiet", "--manifest-path", ROOT / "bench/ceilings/Cargo.toml")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def fail(result: Result, contender: str, reason: object) -> None:
    progress(f"  {contender} failed: {reason}")
    result.failed.append(contender)
    result.ms.pop(contender, None)


def field(entry: Entry, options: argparse.Namespace) -> list[str]:
    """Who takes part."""
    if entry.name in STEPS:
        return ["opweld", *(peer for peer in options.peers if peer in PYTORCH_PEERS)]
    own = ["opweld", "opweld-warm", "opweld-saved"] if options.startup else ["opweld"]
    if entry.name not in PUBLISHED:
        return [*own, *options.peers]
    return [*own, "opweld-exact", *(peer for peer in options.peers if peer not in PYTORCH_PEERS)]


def start(name: str, entry: Entry, options: argparse.Namespace, scratch: Path) -> Contender:
    settings = {peers.PRECISION_VARIABLE: options.precision, "OPWELD_CACHE_DIR": str(scratch)}
    if name in PYTORCH_PEERS or entry.name in STEPS:
        settings |= {} if options.plain_pytorch else peers.PYTORCH_ENVIRONMENT
    if name == "opweld-saved":
        artifact = scratch / "saved.owa"
        output_of(*OPWELD, "compile", entry.model, "--precision", options.precision, "-o", artifact)
        entry = replace(entry, model=artifact)
    return Contender(name, entry, settings, options.cache / "logs")


def race(entry: Entry, options: argparse.Namespace) -> Result:
    result, step = Result(entry.name), STEPS.get(entry.name)
    tolerance = step.tolerance if step else TOLERANCES[options.precision]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.cache)))
        contenders = {}
        for name in field(entry, options):
            try:
                contender = stack.enter_context(closing(start(name, entry, options, scratch)))
            except ContenderError as failure:
                fail(result, name, failure)
                continue
            result.starts[name] = contender.start
            if contender.start.error > tolerance:
                fail(result, name, f"its relative error is {contender.start.error:.1e}")
            elif name in ("opweld-warm", "opweld-saved"):
                contender.close()
            else:
                contenders[name] = contender
        for _ in range(options.rounds):
            run_round(result, contenders, options)
    if "opweld" in result.ms and not step:
        flags = ["--inputs", entry.inputs, "--precision", options.precision, "--seconds", 0]
        launches = json_of(*OPWELD, "bench", entry.model, "--json", *flags)["launches"]
        result.flops = sum(launch["flops"] for launch in launches)
    return result


def run_round(
    result: Result, contenders: dict[str, Contender], options: argparse.Namespace
) -> None:
    ceilings = json_of(*CEILINGS)
    result.instructions = ceilings["instructions"]
    result.peak_gflop_per_s = max(result.peak_gflop_per_s, ceilings["gflop_per_s"])
    result.read_gb_per_s = max(result.read_gb_per_s, ceilings["gb_per_s"])
    medians = {}
    for name in [name for name in contenders if name not in result.failed]:
        try:
            medians[name] = contenders[name].median_ms(options.seconds)
            result.ms[name] = min(medians[name], result.ms.get(name, math.inf))
        except (ContenderError, BrokenPipeError) as failure:
            fail(result, name, failure)
    times = ", ".join(f"{name} {digits(ms)}" for name, ms in medians.items())
    progress(f"  {times} ms; peak {ceilings['gflop_per_s']:.0f} GFLOP/s")


def conditions(options: argparse.Namespace) -> str:
    packages = dict.fromkeys(map(peers.package, options.peers))
    versions = "".join(f", {package} {version(package)}" for package in packages)
    plain = ", PyTorch's default threads and allocator" if options.plain_pytorch else ""
    return (
        f"The lowest median of {options.rounds} round(s), {options.precision}, "
        f"{THREADS} threads, {processor()}{versions}{plain}."
    )


def parse_options() -> argparse.Namespace:
    known = [*WORKLOADS, *PUBLISHED, *STEPS]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"workloads: {', '.join(known)}")
    add = parser.add_argument
    add("--workloads", nargs="+", default=["*"], metavar="NAME", help="names or patterns (all)")
    add("--peers", nargs="*", default=[*PEERS], choices=PEERS, help="whom to race (all)")
    add("--precision", default="fp32", choices=TOLERANCES, help="bf32 races OpenVINO's bf16 alone")
    add("--rounds", type=int, default=3, help="turns for each contender (3)")
    add("--seconds", type=float, default=1.0, help="the length of a turn, after warm-up (1)")
    add("--cache", type=Path, default=TARGET / "race", help="where exports are kept (target/race)")
    add("--minilm", type=Path, help="a copy of the published MiniLM file (it is downloaded)")
    add("--startup", action="store_true", help="also report first results' times and peak memory")
    add("--plain-pytorch", action="store_true", help="leave its threads and allocator as they come")
    add("--save", type=Path, help="a JSON file for the results, which draw.py reads")
    options = parser.parse_args()

    if options.precision != "fp32":
        options.peers = [peer for peer in options.peers if peer == "openvino"]
        known = [name for name in known if name not in STEPS]
    if options.rounds < 1 or options.seconds < 0:
        parser.error("expected at least 1 round of at least 0 seconds")
    for pattern in options.workloads:
        if not fnmatch.filter(known, pattern):
            parser.error(f"no workload matches `{pattern}`; there are {', '.join(known)}")
    matches = (name for pattern in options.workloads for name in fnmatch.filter(known, pattern))
    options.workloads = [*dict.fromkeys(matches)]
    return options


def main() -> int:
    options = parse_options()
    keep_to_two_cores()
    (options.cache / "logs").mkdir(parents=True, exist_ok=True)
    found = Race(conditions(options), [])
    for name in options.workloads:
        progress(name)
        try:
            # A training step is made in each contender's process, and has no files.
            no_files = Entry(name, Path(), Path())
            entry = no_files if name in STEPS else prepare(name, options.cache, options.minilm)
            found.results.append(race(entry, options))
        except (ContenderError, OSError) as failure:
            progress(f"  left out: {failure}")
        if options.save:
            found.save(options.save)
    if found.results:
        print(found.report(startup=options.startup))
    is_whole = len(found.results) == len(options.workloads)
    return int(not is_whole or any(result.failed for result in found.results))


if __name__ == "__main__":
    sys.exit(main())

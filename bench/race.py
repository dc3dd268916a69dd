"""Races opweld against its peers, and prints a Markdown table.

Each contender has its own process and two threads. Once its result has been checked, it takes turns
with the others over several rounds, and its figure is the lowest of its rounds' medians. The
machine's ceilings are measured in the same rounds.
"""

import argparse
import fnmatch
import hashlib
import math
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from common import TARGET, THREADS, ContenderError, json_of, keep_to_two_cores
from contenders import Opweld, Peer
from entries import PUBLISHED, Entry, prepare
from peers import PEERS, PYTORCH_PEERS
from workloads import WORKLOADS

# Wide enough for two implementations of a deep model, and too narrow for the next precision down.
TOLERANCES = {"fp32": 1e-4, "bf32": 5e-2}


@dataclass
class Result:
    """One row of the table."""

    workload: str
    ms: dict[str, float] = field(default_factory=dict)
    failed: set[str] = field(default_factory=set)
    error: float = math.nan
    flops: float = 0.0
    instructions: str = ""
    peak_gflop_per_s: float = 0.0
    read_gb_per_s: float = 0.0

    def fail(self, contender: str, reason: object) -> None:
        progress(f"  {contender} failed: {reason}")
        self.failed.add(contender)
        self.ms.pop(contender, None)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def start(name: str, entry: Entry, options: argparse.Namespace, scratch: Path) -> Opweld | Peer:
    if name in PEERS:
        return Peer(name, entry, options.precision)
    # Workloads of one model share one artifact.
    key = hashlib.sha256(bytes(entry.model)).hexdigest()
    return Opweld(options.opweld, scratch / f"{key}.owa", entry, options.precision)


def race(entry: Entry, options: argparse.Namespace, scratch: Path) -> Result:
    result = Result(entry.name)
    absent = PYTORCH_PEERS if entry.name in PUBLISHED else ()
    with ExitStack() as stack:
        contenders = {}
        for name in ["opweld", *(peer for peer in options.peers if peer not in absent)]:
            try:
                contenders[name] = stack.enter_context(
                    closing(start(name, entry, options, scratch))
                )
                if (error := contenders[name].error) > TOLERANCES[options.precision]:
                    result.fail(name, f"its relative error is {error:.1e}")
            except ContenderError as failure:
                result.fail(name, failure)
        for _ in range(options.rounds):
            run_round(result, contenders, options)
    if isinstance(opweld := contenders.get("opweld"), Opweld):
        result.error, result.flops = opweld.error, opweld.flops
    return result


def run_round(
    result: Result, contenders: dict[str, Opweld | Peer], options: argparse.Namespace
) -> None:
    ceilings = json_of(options.ceilings)
    result.instructions = ceilings["instructions"]
    result.peak_gflop_per_s = max(result.peak_gflop_per_s, ceilings["gflop_per_s"])
    result.read_gb_per_s = max(result.read_gb_per_s, ceilings["gb_per_s"])
    medians = {}
    for name in [name for name in contenders if name not in result.failed]:
        try:
            medians[name] = contenders[name].median_ms(options.seconds)
            result.ms[name] = min(medians[name], result.ms.get(name, math.inf))
        except (ContenderError, BrokenPipeError) as failure:
            result.fail(name, failure)
    times = ", ".join(f"{name} {digits(ms)}" for name, ms in medians.items())
    progress(f"  {times} ms; peak {ceilings['gflop_per_s']:.0f} GFLOP/s")


def digits(value: float) -> str:
    """Three of them, and no exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def row(result: Result, names: list[str]) -> list[str]:
    def time(name: str) -> str:
        if name not in result.ms:
            return "failed" if name in result.failed else "-"
        text = digits(result.ms[name])
        return f"**{text}**" if result.ms[name] == min(result.ms.values()) else text

    score = share = error = "-"
    if own := result.ms.get("opweld"):
        if peer_times := [ms for name, ms in result.ms.items() if name != "opweld"]:
            score = f"{min(peer_times) / own:.2f}"
        share = f"{result.flops / own / 1e6 / result.peak_gflop_per_s:.0%}"
        error = f"{result.error:.0e}" if result.error else "0"
    return [result.workload, *map(time, names), score, share, error]


def report(results: list[Result], options: argparse.Namespace) -> str:
    names = [*options.peers, "opweld"]
    titles = ["Workload", *names, "Best peer / opweld", "Of FMA peak", "Error"]
    rows = [titles, ["---", *["--:"] * (len(titles) - 1)], *(row(each, names) for each in results)]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)

    def span(values: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{value:.0f}" for value in (min(values), max(values))))

    packages = dict.fromkeys("torch" if peer in PYTORCH_PEERS else peer for peer in options.peers)
    versions = "".join(f", {package} {version(package)}" for package in packages)
    return (
        f"{table}\n\n"
        f"Times in ms: the lowest median of {options.rounds} round(s), {options.precision}, "
        f"{THREADS} threads, "
        f"{processor()}{versions}.\n"
        "The peers are called from Python; opweld is timed by `opweld bench`, without it.\n"
        f"Ceilings beside the workloads: {span([each.peak_gflop_per_s for each in results])} "
        f"GFLOP/s of {results[0].instructions} FMA, "
        f"{span([each.read_gb_per_s for each in results])} GB/s read."
    )


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, "an unnamed processor")


def parse_options() -> argparse.Namespace:
    known = [*WORKLOADS, *PUBLISHED]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"workloads: {', '.join(known)}")
    add = parser.add_argument
    add("--workloads", nargs="+", default=["*"], metavar="NAME", help="names or patterns (all)")
    add("--peers", nargs="*", default=[*PEERS], choices=PEERS, help="whom to race (all)")
    add("--precision", default="fp32", choices=TOLERANCES, help="bf32 races OpenVINO's bf16 alone")
    add("--rounds", type=int, default=3, help="turns for each contender (3)")
    add("--seconds", type=float, default=1.0, help="the length of a turn, after warm-up (1)")
    add("--cache", type=Path, default=TARGET / "race", help="where exports are kept (target/race)")
    add("--minilm", type=Path, help="a copy of the published MiniLM file (it is downloaded)")
    add("--opweld", type=Path, default=TARGET / "release/opweld", help="the binary to race")
    add("--ceilings", type=Path, default=TARGET / "release/ceilings", help="the ceilings binary")
    options = parser.parse_args()

    if options.precision != "fp32":
        options.peers = [peer for peer in options.peers if peer == "openvino"]
    if options.rounds < 1 or options.seconds < 0:
        parser.error("expected at least 1 round of at least 0 seconds")
    for binary in (options.opweld, options.ceilings):
        if not binary.exists():
            parser.error(f"there is no {binary}; `make race` builds it")
    for pattern in options.workloads:
        if not fnmatch.filter(known, pattern):
            parser.error(f"no workload matches `{pattern}`; there are {', '.join(known)}")
    matches = (name for pattern in options.workloads for name in fnmatch.filter(known, pattern))
    options.workloads = [*dict.fromkeys(matches)]
    return options


def main() -> int:
    options = parse_options()
    keep_to_two_cores()
    options.cache.mkdir(parents=True, exist_ok=True)
    results = []
    with tempfile.TemporaryDirectory(dir=options.cache) as scratch:
        for name in options.workloads:
            progress(name)
            try:
                entry = prepare(name, options.cache, options.minilm)
            except (ContenderError, OSError) as failure:
                progress(f"  left out, since it could not be prepared: {failure}")
                continue
            results.append(race(entry, options, Path(scratch)))
    if results:
        print(report(results, options))
    return int(len(results) < len(options.workloads) or any(each.failed for each in results))


if __name__ == "__main__":
    sys.exit(main())

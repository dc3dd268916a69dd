"""Sets the cost model's estimate of each launch beside its time, and prints a Markdown table.

The model describes a nominal machine, so all estimates are scaled by one factor for this one: the
median of time over estimate, with each model weighing the same and each launch its share of it.
"""

import argparse
import fnmatch
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import OPWELD, TARGET, THREADS, json_of, keep_to_two_cores, processor
from entries import PUBLISHED, prepare
from workloads import WORKLOADS

CLOSE = 2.0


@dataclass(frozen=True)
class Launch:
    name: str
    kind: str
    ms: float
    estimated_ms: float

    def is_close(self, factor: float) -> bool:
        return 1 / CLOSE <= self.ms / (factor * self.estimated_ms) <= CLOSE


def measure(name: str, options: argparse.Namespace) -> list[Launch]:
    entry = prepare(name, options.cache, options.minilm)
    flags = ["--inputs", entry.inputs, "--threads", options.threads, "--seconds", options.seconds]
    flags += ["--target", options.target] if options.target else []
    report = json_of(*OPWELD, "bench", entry.model, "--json", *flags)
    return [
        Launch(launch["name"], launch["kind"], launch["median_ms"], launch["estimated_ms"])
        for launch in report["launches"]
    ]


def total_ms(launches: list[Launch]) -> float:
    return sum(launch.ms for launch in launches)


def machine_factor(models: list[list[Launch]]) -> float:
    ratios = [launch.ms / launch.estimated_ms for model in models for launch in model]
    shares = [launch.ms / total_ms(model) for model in models for launch in model]
    return float(np.quantile(ratios, 0.5, weights=shares, method="inverted_cdf"))


def print_models(models: dict[str, list[Launch]], factor: float) -> None:
    print(f"| Model | Launches | Time, ms | Estimate, ms | Time within {CLOSE:g}x |")
    print("|---|--:|--:|--:|--:|")
    for name, launches in models.items():
        ms = total_ms(launches)
        estimate = factor * sum(launch.estimated_ms for launch in launches)
        close = total_ms([launch for launch in launches if launch.is_close(factor)]) / ms
        print(f"| {name} | {len(launches)} | {ms:.3g} | {estimate:.3g} | {close:.0%} |")


def print_launches(models: dict[str, list[Launch]], factor: float) -> None:
    print("| Model | Launch | Kind | Time, ms | Estimate, ms | Ratio |")
    print("|---|---|---|--:|--:|--:|")
    for name, launches in models.items():
        for launch in launches:
            estimate = factor * launch.estimated_ms
            figures = f"{launch.ms:.3g} | {estimate:.3g} | {launch.ms / estimate:.2f}"
            print(f"| {name} | {launch.name} | {launch.kind} | {figures} |")


def parse_options() -> argparse.Namespace:
    known = [*WORKLOADS, *PUBLISHED]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"workloads: {', '.join(known)}")
    add = parser.add_argument
    add("--workloads", default="*", metavar="PATTERN", help="which to measure (all)")
    add("--launches", action="store_true", help="also print a row for each launch")
    add("--threads", type=int, default=THREADS, help=f"({THREADS})")
    add("--target", help="(this machine's best)")
    add("--seconds", type=float, default=2.0, help="for each workload (2)")
    add("--cache", type=Path, default=TARGET / "race", help="where exports are kept (target/race)")
    add("--minilm", type=Path, help="a copy of the published MiniLM file (it is downloaded)")
    options = parser.parse_args()
    options.names = fnmatch.filter(known, options.workloads)
    if not options.names:
        parser.error(f"no workload matches `{options.workloads}`; there are {', '.join(known)}")
    return options


def main() -> None:
    options = parse_options()
    keep_to_two_cores()
    models = {name: measure(name, options) for name in options.names}
    factor = machine_factor([*models.values()])
    if options.launches:
        print_launches(models, factor)
        print()
    print_models(models, factor)
    print(f"\nEstimates are scaled by {factor:.2f}; {options.threads} threads, {processor()}.")


if __name__ == "__main__":
    main()

"""Bounds the speed-up that many cores could give, from times on one.

Each launch is cut as for N threads and run on one. Threads take whole tiles, so a launch that took
t is charged t ceil(tiles / N) / tiles, and a barrier. Memory that cores share is not modelled.
"""

import argparse
import math
from typing import Any

from common import OPWELD, TARGET, json_of, processor
from entries import Entry, prepare

BARRIER_MS = 0.002
MODELS = ["other-bert-1x128", "other-dinov2-1x224", "resnet18-1x224"]


def launches(entry: Entry, threads: int, seconds: float) -> list[Any]:
    options = ["--threads", 1, "--split-for", threads, "--seconds", seconds]
    report = json_of(*OPWELD, "bench", entry.model, "--inputs", entry.inputs, "--json", *options)
    return list(report["launches"])


def charged_ms(launch: Any, threads: int) -> float:
    tiles = launch["tiles"]
    if tiles == 0:
        return 0
    return float(launch["median_ms"] * math.ceil(tiles / threads) / tiles + BARRIER_MS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=MODELS, help="names from the race")
    parser.add_argument("--threads", nargs="+", type=int, default=[8, 32, 64])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each model and count")
    options = parser.parse_args()
    print(f"{processor()}\n")
    print(f"| Workload | One thread, ms | {' | '.join(map(str, options.threads))} |")
    print("| --- | --: |" + " --: |" * len(options.threads))
    for name in options.workloads:
        entry = prepare(name, TARGET / "race", None)
        plain = sum(launch["median_ms"] for launch in launches(entry, 1, options.seconds))
        bounds = []
        for threads in options.threads:
            cut = launches(entry, threads, options.seconds)
            bounds.append(plain / sum(charged_ms(launch, threads) for launch in cut))
        print(f"| {name} | {plain:.3g} | {' | '.join(f'{x:.1f}' for x in bounds)} |", flush=True)


if __name__ == "__main__":
    main()

"""Times the launches of a call, as `opweld bench` does."""

import statistics
import time
from typing import Any

from ._native import Engine

# Calls are repeated for about so long, within these counts.
_SECONDS = 0.1
_FEWEST_CALLS = 3
_MOST_CALLS = 100


def profile(engine: Engine, inputs: tuple[Any, ...]) -> list[dict[str, Any]]:
    # The first call warms the caches, and its times are replaced.
    launches = engine.profile(inputs)
    calls: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(calls) < _FEWEST_CALLS or (
        len(calls) < _MOST_CALLS and time.perf_counter() < deadline
    ):
        calls.append([launch["median_ms"] for launch in engine.profile(inputs)])

    for launch, times in zip(launches, zip(*calls, strict=False), strict=False):
        launch["median_ms"] = statistics.median(times)
        nanoseconds = max(1e6 * launch["median_ms"], 1)
        launch["gflop_per_s"] = launch["flops"] / nanoseconds
        launch["gb_per_s"] = launch["bytes"] / nanoseconds
    return launches

"""Races torch.compile's back ends, opweld and Inductor, and times a call from Python.

Each race has a process of its own and empty caches. A first call is split into Dynamo's tracing and
guards, AOTAutograd's tracing, and the rest: from the ATen graph to the first result.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import opweld

from common import THREADS, keep_to_two_cores
from peers import KEEP_MEMORY

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", (1, 16)),
    "minilm-8x128": ("sentence-transformers/all-MiniLM-L6-v2", (8, 128)),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", (1, 128)),
}
BACKENDS = ("opweld", "inductor")


def clock() -> int:
    """Nanoseconds: of the wall, or with --cpu-time of this process and its finished children."""
    return int(sum(os.times()[:4]) * 1e9) if "--cpu-time" in sys.argv else time.perf_counter_ns()


def call_cost() -> None:
    for width in (64, 4096):
        ty = f"f32[..., {width}]"
        norm = opweld.compile(f"graph f(x: {ty}, w: f32[{width}]) -> (y) {{ y = rms_norm(x, w) }}")
        names = {"norm": norm, "x": np.ones((1, width), "f"), "w": np.ones(width, "f")}
        times = timeit.repeat("norm(x, w)", globals=names, number=1000, repeat=50)
        print(f"RMSNorm of one row of {width}: {statistics.median(times) * 1e3:.2f} us a call")


def load(name: str) -> tuple[Callable[..., Any], Any]:
    import torch
    import transformers

    path, shape = MODELS[name]
    torch.manual_seed(0)
    tokens = torch.randint(1000, 30000, shape)
    if name == "smollm":
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        return lambda ids: model(ids, logits_to_keep=1, use_cache=False).logits, tokens
    model = transformers.AutoModel.from_pretrained(path)
    return lambda ids: model(ids).last_hidden_state, tokens


def first_call(function: Any, tokens: Any, backend: str, *, freeze: bool) -> Callable[..., Any]:
    import torch
    from torch._functorch import aot_autograd
    from torch._inductor import config

    spent: Counter[str] = Counter()

    def timed(part: str, step: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **keywords: Any) -> Any:
            start = clock()
            try:
                return step(*args, **keywords)
            finally:
                spent[part] += clock() - start

        return run

    def compiler(graph: Any, inputs: Any) -> Callable[..., Any]:
        options = {"freeze": freeze, "fallback": False} if backend == "opweld" else {}
        step = timed("backend", torch._dynamo.lookup_backend(backend))
        return timed(
            "run", step(graph, inputs, options=options) if options else step(graph, inputs)
        )

    compiled: Callable[..., Any] = torch.compile(function, backend=compiler, fullgraph=True)
    with (
        config.patch(freezing=freeze and backend == "inductor"),
        patch.object(
            aot_autograd, "aot_stage2_compile", timed("aten", aot_autograd.aot_stage2_compile)
        ),
    ):
        found = timed("all", compiled)(tokens)
    torch.testing.assert_close(found, function(tokens), rtol=1e-3, atol=1e-3)
    dynamo, aot = spent["all"] - spent["backend"] - spent["run"], spent["backend"] - spent["aten"]
    print(
        f"  {backend:8} Dynamo {dynamo / 1e9:5.2f} s, AOTAutograd {aot / 1e9:5.2f} s,"
        f" from ATen on {(spent['aten'] + spent['run']) / 1e9:6.2f} s",
        flush=True,
    )
    return compiled


def race(name: str, backends: list[str], rounds: int, *, freeze: bool) -> None:
    import torch

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    function, tokens = load(name)
    print(f"{name}, {'frozen' if freeze else 'not frozen'}", flush=True)
    contenders = {
        backend: first_call(function, tokens, backend, freeze=freeze) for backend in backends
    }
    times: dict[str, list[float]] = {backend: [] for backend in backends}
    for _ in range(rounds):
        for backend, compiled in contenders.items():
            # The last contender's threads stop spinning, and this one's caches warm up.
            time.sleep(0.1)
            times[backend] += timeit.repeat(
                "f(x)", globals={"f": compiled, "x": tokens}, number=1, repeat=6
            )[1:]
    for backend, found in times.items():
        print(f"  {backend:8} {statistics.median(found) * 1e3:.2f} ms a call")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument(
        "--modes", nargs="+", choices=["live", "frozen"], default=["live", "frozen"]
    )
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--cpu-time", action="store_true", help="for first calls on a busy machine")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        race(args.models[0], args.backends, args.rounds, freeze=args.modes == ["frozen"])
        return
    if args.cpu_time:
        # A pool of workers would outlive the first call, and its time would not be counted.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    keep_to_two_cores()
    call_cost()
    for name in args.models:
        for mode in args.modes:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, *sys.argv, "--here", "--models", name, "--modes", mode]
                # Inductor keeps its precompiled headers in the folder for temporary files.
                variables = ["OPWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"]
                folders = dict.fromkeys(variables, cache)
                subprocess.run(command, env=os.environ | folders | KEEP_MEMORY, check=True)


if __name__ == "__main__":
    main()

"""Checks opweld on this machine's first GPU, races it there and on the CPU, and prints one table.

It needs an NVIDIA driver and PyTorch, ends within eight minutes, and exits with 1 if a case fails.
Each result is saved as it comes.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from zipfile import ZipFile

from kit import HERE, Result, Settings, read_results


@dataclass(frozen=True)
class Stage:
    name: str
    script: str
    seconds: int


# The stages of a phase run side by side. One that takes times has the machine to itself.
PHASES = [
    [
        Stage("goldens", "check_graphs.py", 110),
        Stage("random", "check_graphs.py", 110),
        Stage("torch", "check_torch.py", 110),
        Stage("sanitizer", "check_graphs.py", 110),
        Stage("hopper", "check_graphs.py", 110),
    ],
    [Stage("race", "race_gpu.py", 100)],
    [Stage("hopper-race", "race_hopper.py", 100)],
    [Stage("steps", "race_steps.py", 80)],
    [Stage("cpu", "race_cpu.py", 80)],
]

# The emulator is far slower than a GPU.
REHEARSAL_SLOWDOWN = 10

# An H100.
EMULATED_GPU = {"capability": 90, "memory": 1 << 32, "ptx_version": 99, "patience": 1 << 28}


def environment(site: Path, *, rehearses: bool) -> dict[str, str]:
    """With the kit's wheel unpacked in `site`, so that nothing is installed."""
    for wheel in HERE.glob("opweld-*.whl"):
        ZipFile(wheel).extractall(site)
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    added = {"PYTHONPATH": os.pathsep.join(paths), "OPWELD_CACHE_DIR": str(site / "cache")}
    if rehearses:
        added["LD_PRELOAD"] = str(HERE / "stand-in.so")
        added["OPWELD_STAND_IN_GPUS"] = json.dumps([EMULATED_GPU])
    return os.environ | added


def sanitizer() -> list[str] | None:
    places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    tool = shutil.which("compute-sanitizer", path=places)
    # Unless it ends the context, an error would not show as the failure of its case.
    return [tool, "--error-exitcode=3", "--destroy-on-device-error=context"] if tool else None


def run_stage(stage: Stage, options: argparse.Namespace, env: dict[str, str]) -> None:
    """A failure may break a process's GPU context, so another then takes the remaining cases."""
    seconds = stage.seconds * (REHEARSAL_SLOWDOWN if options.rehearse else 1)
    deadline = time.time() + seconds
    path = options.results / f"{stage.name}.jsonl"
    path.write_text("")
    settings = Settings(
        stage.name, str(path), deadline, options.only, options.rehearse, options.quick
    )
    command = [sys.executable, str(HERE / stage.script), json.dumps(asdict(settings))]
    # The emulator checks every access itself.
    if stage.name == "sanitizer" and not options.rehearse:
        tool = sanitizer()
        if tool is None:
            return Result("all", "skipped", "there is no compute-sanitizer").save(path)
        command = tool + command

    log = path.with_suffix(".log")
    log.write_text("")
    while True:
        before = len(read_results(path))
        status = run_until(command, env, log, deadline)
        results = read_results(path)
        if status == 0:
            return None
        cause = "its time ran out" if status is None else f"its process ended with {status}"
        verdict = "late" if status is None else "FAILED"
        if results and results[-1].verdict == "started":
            Result(results[-1].case, verdict, f"{cause}; see {log.name}").save(path)
        elif status is None or len(results) == before or results[-1].verdict != "FAILED":
            return Result("the rest", verdict, f"{cause}; see {log.name}").save(path)
        if status is None:
            return None


def run_until(command: list[str], env: dict[str, str], log: Path, deadline: float) -> int | None:
    """The exit status, or `None` if it had to be stopped."""
    with log.open("a") as output:
        process = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return process.wait(max(deadline - time.time(), 0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def table(results: dict[str, list[Result]]) -> str:
    """Cases that passed with nothing to tell are only counted."""
    rows = [("Stage", "Case", "Result", "Details"), ("---",) * 4]
    for stage, own in results.items():
        plain = [result for result in own if result.verdict == "ok" and not result.details]
        if plain:
            rows.append((stage, f"{len(plain)} cases", "ok", ""))
        for result in own:
            if result not in plain:
                details = " ".join(result.details.replace("|", "/").split())[:300]
                rows.append((stage, result.case, result.verdict, details))
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = ([*map(str.ljust, row, widths), row[3]] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parse_options() -> argparse.Namespace:
    names = [stage.name for phase in PHASES for stage in phase]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="+", default=names, choices=names, help="those to run (all)")
    add("--only", default="*", metavar="PATTERN", help="the cases to run (all)")
    add("--results", type=Path, default=HERE / "results", help="where they and the logs are saved")
    add("--rehearse", action="store_true", help="use the emulator, and PyTorch on the CPU")
    add("--quick", action="store_true", help="run a few cases of each stage, and no Inductor")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    options.results.mkdir(parents=True, exist_ok=True)
    started = time.time()
    results: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory() as site:
        env = environment(Path(site), rehearses=options.rehearse)
        for phase in PHASES:
            stages = [stage for stage in phase if stage.name in options.stages]
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                list(pool.map(lambda stage: run_stage(stage, options, env), stages))
            for stage in stages:
                results[stage.name] = read_results(options.results / f"{stage.name}.jsonl")
                print(f"{stage.name}: done after {time.time() - started:.0f} s", file=sys.stderr)
            (options.results / "table.md").write_text(table(results) + "\n")
    print(table(results))
    print("A percentage is opweld's speed as a share of the other's.")
    return int(any(result.verdict == "FAILED" for own in results.values() for result in own))


if __name__ == "__main__":
    sys.exit(main())

"""What the stages share: their settings, the loop over their cases, and the files of results."""

import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path

HERE = Path(__file__).resolve().parent

# The cases of each stage that `--quick` runs.
QUICK_CASES = 2

# A stage starts no case with less time left than this.
LAST_SECONDS = 5

# It raises if something is wrong, and may give something to tell.
Case = Callable[[], str | None]


class SkippedError(Exception):
    """The case can say nothing on this machine."""


@dataclass(frozen=True)
class Settings:
    stage: str
    results: str
    deadline: float
    only: str
    rehearses: bool
    is_quick: bool

    @staticmethod
    def of_process() -> "Settings":
        return Settings(**json.loads(sys.argv[1]))

    @property
    def device(self) -> str:
        """PyTorch's, whose own CUDA runtime cannot run on the emulator."""
        return "cpu" if self.rehearses else "cuda"

    def capability(self) -> int:
        """The GPU's, times ten. The emulated one is an H100."""
        if self.rehearses:
            return 90
        import torch

        major, minor = torch.cuda.get_device_capability()
        return int(10 * major + minor)

    def has_hopper(self) -> bool:
        return self.capability() == 90


@dataclass(frozen=True)
class Result:
    case: str
    # started, ok, FAILED, skipped or late.
    verdict: str
    details: str = ""

    def save(self, path: Path) -> None:
        with path.open("a") as file:
            print(json.dumps(asdict(self)), file=file)


def read_results(path: Path) -> list[Result]:
    """The last word on each case."""
    results = (Result(**json.loads(line)) for line in path.read_text().splitlines())
    return list({result.case: result for result in results}.values())


def run_cases(settings: Settings, cases: Mapping[str, Case]) -> None:
    """Runs those that have no result yet. It ends the process at the first that fails."""
    path = Path(settings.results)
    names = [name for name in cases if fnmatch(name, settings.only)]
    if settings.is_quick:
        names = names[:QUICK_CASES]
    done = {result.case for result in read_results(path)}
    names = [name for name in names if name not in done]
    for position, name in enumerate(names):
        if time.time() + LAST_SECONDS > settings.deadline:
            return Result("the rest", "late", f"{len(names) - position} were not run").save(path)
        print(f"== {name}", flush=True)
        Result(name, "started").save(path)
        try:
            Result(name, "ok", cases[name]() or "").save(path)
        except SkippedError as reason:
            Result(name, "skipped", str(reason)).save(path)
        except Exception as error:
            traceback.print_exc()
            Result(name, "FAILED", str(error) or type(error).__name__).save(path)
            sys.exit(1)
    return None


def race(timers: Mapping[str, Callable[[], float]], rounds: int) -> str:
    """Each timer gives the seconds of a call. They take turns, and each is judged by its median."""
    taken = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    seconds = {name: statistics.median(turn[name] for turn in taken) for name in timers}
    own = seconds.pop("opweld")
    others = (f"{name} {1e6 * other:.0f} ({other / own:.0%})" for name, other in seconds.items())
    return f"opweld {1e6 * own:.0f} us; {', '.join(others)}"

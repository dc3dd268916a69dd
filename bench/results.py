"""What a race found: as a JSON file, and as Markdown tables."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from entries import PUBLISHED
from peers import PEERS, PYTORCH_PEERS, Start
from training import AUTOCAST_STEPS, STEPS, WHOLE_STEPS


@dataclass
class Result:
    """One workload's."""

    workload: str
    ms: dict[str, float] = field(default_factory=dict)
    starts: dict[str, Start] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)
    flops: float = 0.0
    instructions: str = ""
    peak_gflop_per_s: float = 0.0
    read_gb_per_s: float = 0.0

    @property
    def best_peer_ms(self) -> float | None:
        return min((ms for name, ms in self.ms.items() if name in PEERS), default=None)

    @property
    def score(self) -> float | None:
        """The fastest peer's time over opweld's."""
        best, own = self.best_peer_ms, self.ms.get("opweld")
        return best / own if best and own else None

    @property
    def group(self) -> str:
        if self.workload in AUTOCAST_STEPS:
            return "Whole steps under autocast"
        if self.workload in STEPS:
            return "Whole steps" if self.workload in WHOLE_STEPS else "Norms, forward and backward"
        if self.workload.startswith("other-"):
            return "Other models"
        return "The published MiniLM" if self.workload in PUBLISHED else "Inference"

    def cell(self, name: str) -> str:
        if name not in self.ms:
            return "failed" if name in self.failed else "-"
        text = digits(self.ms[name])
        return f"**{text}**" if self.ms[name] == min(self.ms.values()) else text


@dataclass
class Race:
    conditions: str
    results: list[Result]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1))

    @staticmethod
    def load(path: Path) -> "Race":
        race = json.loads(path.read_text())
        for result in race["results"]:
            result["starts"] = {name: Start(**start) for name, start in result["starts"].items()}
        return Race(race["conditions"], [Result(**result) for result in race["results"]])

    def groups(self) -> dict[str, list[Result]]:
        titles = dict.fromkeys(result.group for result in self.results)
        return {title: [each for each in self.results if each.group == title] for title in titles}

    def report(self, *, startup: bool) -> str:
        parts = [f"{title}, in ms:\n\n{times(group)}" for title, group in self.groups().items()]
        if startup:
            parts += starts([result for result in self.results if result.workload not in STEPS])
        peak = span(result.peak_gflop_per_s for result in self.results)
        read = span(result.read_gb_per_s for result in self.results)
        ceilings = f"{peak} GFLOP/s of {self.results[0].instructions} FMA, {read} GB/s read"
        return "\n\n".join([*parts, f"{self.conditions}\nCeilings beside them: {ceilings}."])


def digits(value: float) -> str:
    """Three of them, and no exponent."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def span(values: Iterable[float]) -> str:
    lowest, *_, highest = sorted([*values] * 2)
    return " to ".join(dict.fromkeys([f"{lowest:.0f}", f"{highest:.0f}"]))


def table(rows: list[dict[str, str]]) -> str:
    """Columns that would be empty are left out."""
    titles = [title for title in rows[0] if any(row[title] != "-" for row in rows)]
    lines = [titles, ["---", *["--:"] * (len(titles) - 1)]]
    lines += [[row[title] for title in titles] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def times(results: list[Result]) -> str:
    def row(result: Result) -> dict[str, str]:
        own, exact = result.ms.get("opweld"), result.ms.get("opweld-exact")
        share = own and result.flops / own / 1e6 / result.peak_gflop_per_s
        return {
            "Workload": result.workload,
            **{name: result.cell(name) for name in [*PEERS, "opweld", "opweld-exact"]},
            "Best peer / opweld": f"{result.score:.2f}" if result.score else "-",
            "Symbolic / exact": f"{own / exact:.2f}" if own and exact else "-",
            "Of FMA peak": f"{share:.0%}" if share else "-",
            "Error": f"{result.starts['opweld'].error:.0e}".replace("e+00", "") if own else "-",
        }

    text = table([row(result) for result in results])
    if len(scores := [result.score for result in results if result.score]) > 1:
        mean = statistics.geometric_mean(scores)
        text += f"\n\nGeometric mean of {len(scores)}: {mean:.2f}. Lowest: {min(scores):.2f}."
    return text


def starts(results: list[Result]) -> list[str]:
    """PyTorch is left out: it starts from another model, and Inductor keeps its own cache."""
    own = {
        "opweld": "opweld, nothing cached",
        "opweld-warm": "opweld, warm cache",
        "opweld-saved": "opweld, from its artifact",
    }
    titles = {name: name for name in PEERS if name not in PYTORCH_PEERS} | own

    def row(result: Result, measure: str) -> dict[str, str]:
        found = {name: getattr(start, measure) for name, start in result.starts.items()}
        cells = {titles[name]: digits(found[name]) if found.get(name) else "-" for name in titles}
        return {"Workload": result.workload, **cells}

    measures = {
        "compile_seconds": "Seconds in `opweld.compile`",
        "seconds": "Seconds from the model's file to the first result",
        "peak_mb": "The process's peak resident memory by then, in MB",
    }
    return [
        f"{title}:\n\n{table([row(result, measure) for result in results])}"
        for measure, title in measures.items()
        if results
    ]

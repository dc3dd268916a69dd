"""Draws what `race.py --save` has written: each contender's speed over the fastest peer's."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from peers import PEERS
from results import Race, Result

COLOURS = dict(zip(PEERS, ["#c9c9c9", "#8c8c8c", "#9ecae1", "#4a8fc2"], strict=True))
COLOURS["opweld"] = "#e6550d"


def save(figure: Figure, path: Path) -> None:
    """As SVG or PNG, by the name. The same results give the same file."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opweld"}):
        figure.savefig(path, dpi=90, metadata={"Date": None, "Creator": None})
    if path.suffix == ".png":
        # With a palette it takes a third of the bytes.
        Image.open(path).convert("RGB").quantize().save(path, optimize=True)


def bars(race: Race) -> Figure:
    scored = Race(race.conditions, [result for result in race.results if result.score])
    groups = scored.groups()
    heights = [len(results) * (len(contenders(results)) + 1.5) for results in groups.values()]
    figure = Figure((8, 0.8 + 0.4 * len(groups) + 0.075 * sum(heights)), layout="constrained")
    plots = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    legend = {}
    for plot, (title, results) in zip(plots, groups.items(), strict=True):
        names = contenders(results)
        for place, name in enumerate(names):
            speeds = [(each.best_peer_ms or 0) / each.ms.get(name, 1e99) for each in results]
            offset = (place - (len(names) - 1) / 2) / (len(names) + 1.5)
            rows = [row + offset for row in range(len(results))]
            legend[name] = plot.barh(rows, speeds, 1 / (len(names) + 1.5), color=COLOURS[name])
        plot.bar_label(legend["opweld"], fmt="%.2f", padding=2, fontsize=8)
        plot.axvline(1, color="black", linewidth=0.6)
        plot.set_yticks(range(len(results)), [result.workload for result in results], fontsize=8)
        plot.set_ylim(len(results) - 0.5, -0.5)
        plot.set_title(title, fontsize=10, loc="left")
        plot.spines[["top", "right"]].set_visible(False)
    plots[-1].set_xlabel("Speed over the fastest peer's")
    figure.legend(legend.values(), legend, loc="outside upper right", ncols=5, frameon=False)
    return figure


def contenders(results: list[Result]) -> list[str]:
    return [name for name in COLOURS if any(name in result.ms for result in results)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="the JSON files of one race or more")
    parser.add_argument("--out", type=Path, default=Path("docs/race.svg"), help="(docs/race.svg)")
    options = parser.parse_args()
    results = [result for path in options.results for result in Race.load(path).results]
    if not any(result.score for result in results):
        parser.error("expected a workload that opweld and a peer have both finished")
    save(bars(Race("", results)), options.out)


if __name__ == "__main__":
    main()

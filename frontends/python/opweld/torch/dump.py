"""The option `dump` of `torch.compile`: a folder that gets each graph, and each fallback."""

from itertools import count
from os import PathLike
from pathlib import Path

from .._native import Graph, Primal

Folder = str | PathLike[str]


def _fallbacks(folder: Folder) -> Path:
    """The file is there even if it lists nothing."""
    path = Path(folder) / "fallbacks.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def write_fallback(folder: Folder, line: str) -> None:
    with _fallbacks(folder).open("a", encoding="utf-8") as file:
        print(line, file=file)


def write_graph(folder: Folder, graph: Graph, primal: Primal) -> None:
    """Under the first free number, so that several processes can share the folder."""
    _fallbacks(folder)
    for number in count():
        path = Path(folder) / f"graph_{number}.ow"
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    text, as_json = primal.explain()
    path.write_text(graph.text(), encoding="utf-8")
    path.with_suffix(".explain.txt").write_text(text, encoding="utf-8")
    path.with_suffix(".explain.json").write_text(as_json, encoding="utf-8")

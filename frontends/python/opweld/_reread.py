"""Gets a module's graph from its source again, since a large one is not kept to be explained."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from . import _native
from ._native import Error, Primal
from ._settings import Settings
from ._source import Source, path_of, read


class Reread:
    def __init__(self, source: Source, settings: Settings, inputs: dict[str, Any]) -> None:
        path = path_of(source)
        self._source = source if path is None else path.resolve()
        self._settings = replace(settings, save_plan=None, tune=False, tune_seconds=None)
        self._inputs = inputs
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int] | None:
        if not isinstance(self._source, Path) or not self._source.exists():
            return None
        status = self._source.stat()
        return status.st_size, status.st_mtime_ns

    def primal(self) -> Primal:
        if self._current_stamp() != self._stamp:
            raise Error(
                f"{self._source!s} has changed since this module was compiled; compile it again, or"
                " keep the graph in memory with `differentiable=True`"
            )
        origin, settings, samples = read(self._source, self._settings, self._inputs)
        return _native.prepare(origin, settings, {}, samples).primal()

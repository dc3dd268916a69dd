"""Fits the keywords of `opweld.compile` to a converted program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._settings import Settings
from .convert import Converted


def settings_for(made: Converted, given: Settings, *, has_samples: bool) -> Settings:
    """With the program's state, and with the example's sizes as hints where nothing else is."""

    def by_symbol(sizes: Sequence[tuple[str, int]]) -> list[tuple[str, int]]:
        return [(made.aliases.get(name, name), size) for name, size in sizes]

    dim = by_symbol(given.dim)
    hint = by_symbol(given.hint)
    named = dict([*dim, *hint])
    if not has_samples:
        hint += [(name, size) for name, size in made.hints.items() if name not in named]

    pairs = dict(made.state)
    if "auto" in given.state:
        # A cache that is passed and returned under one key has the same names on both sides.
        pairs |= {name: name for name in made.graph.input_names() if name in made.outputs}
    state = [*given.state, *(f"{old}={new}" for old, new in pairs.items())]
    return replace(given, dim=dim, hint=hint, state=state)


def samples_for(made: Converted, settings: Settings, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """What the tuner and `auto` measure on: the caller's inputs, or else the program's examples."""
    is_measured = settings.tune or "auto" in map(str.lower, settings.precision)
    if not inputs and is_measured and not settings.dim:
        inputs = made.examples
    return {**made.empty_state, **inputs} if inputs else {}

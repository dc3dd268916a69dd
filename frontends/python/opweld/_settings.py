"""How a graph is to be compiled. The native module reads these into the driver's settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike


@dataclass(frozen=True, kw_only=True)
class Settings:
    target: Sequence[str] = ()
    # At most one.
    backend: Sequence[str] = ()
    precision: Sequence[str] = ()
    tolerance: float | None = None
    # As JSON, so that nothing depends on its file afterwards.
    plan: str | None = None
    save_plan: str | PathLike[str] | None = None
    # At most one of each of these two.
    quantize: Sequence[str] = ()
    state_dtype: Sequence[str] = ()
    state: Sequence[str] = ()
    last_position: Sequence[str] = ()
    dim: Sequence[tuple[str, int]] = ()
    hint: Sequence[tuple[str, int]] = ()
    fuse: bool = True
    tune: bool = False
    tune_seconds: float | None = None
    cache: bool = True
    threads: int | None = None


def listed(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """An option that takes one name or several."""
    if given is None:
        return ()
    return tuple(given) if isinstance(given, list | tuple) else (str(given),)

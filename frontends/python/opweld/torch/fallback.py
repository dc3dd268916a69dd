"""Tells the user of what PyTorch runs in opweld's place."""

import warnings

from .._native import Error
from .runner import Settings

_warned: set[str] = set()


def report(settings: Settings, op: str, detail: str = "") -> None:
    """Warns once for each op, or raises if there is to be no fallback."""
    what = f"{op} ({detail})" if detail else op
    if not settings.fallback:
        raise Error(f'opweld lacks {what}; to run it in PyTorch, leave out "fallback": False')
    if op not in _warned:
        _warned.add(op)
        warnings.warn(f"opweld lacks {what}, so PyTorch runs it", stacklevel=1)

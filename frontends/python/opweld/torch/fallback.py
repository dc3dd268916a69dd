"""Tells the user of what PyTorch runs in opweld's place."""

import re
import warnings

import torch
from torch import fx

from .._native import Error
from .dump import write_fallback
from .runner import Settings

_warned: set[str] = set()


def place_of(node: fx.Node) -> str:
    """` at FILE:LINE` of the model's own code, where PyTorch has noted that."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [(file, line) for file, line in frames if not file.startswith(torch.__path__[0] + "/")]
    return " at {}:{}".format(*own[-1]) if own else ""


def report(settings: Settings, op: str, detail: str = "", place: str = "") -> None:
    """Warns once for each op, or raises if there is to be no fallback."""
    what = f"{op} ({detail})" if detail else op
    if settings.dump is not None:
        write_fallback(settings.dump, what + place)
    if not settings.fallback:
        raise Error(f'opweld lacks {what}; to run it in PyTorch, leave out "fallback": False')
    if op not in _warned:
        _warned.add(op)
        warnings.warn(f"opweld lacks {what}, so PyTorch runs it", stacklevel=1)

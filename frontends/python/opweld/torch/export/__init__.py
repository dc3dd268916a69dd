"""Turns a program of `torch.export` into one graph, which then needs neither PyTorch nor Python.

`program.py` reads it and spells it in the ops that have lowerings. `convert.py` decides what its
inputs and outputs become, `body.py` lowers the ops between them, and `sizes.py` their sizes.
`guards.py` finds what a call has to check.
"""

from .convert import Converted, convert
from .request import samples_for, settings_for

__all__ = ["Converted", "convert", "samples_for", "settings_for"]

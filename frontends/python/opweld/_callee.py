"""A module's graph, as PyTorch calls and differentiates it.

The arguments of a PyTorch op are tensors, numbers and strings, so a traced graph names a module by
a key. Inductor caches code under that key and `torch.export` saves it. It must therefore mean the
same graph in every process, or else nothing at all.
"""

import hashlib
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

from ._native import Engine, Error, Primal, Size

# A graph with more weights than this gets a random key, since hashing would slow its compilation.
_MOST_HASHED_BYTES = 1 << 16

_BY_KEY: WeakValueDictionary[str, "Callee"] = WeakValueDictionary()


class Port(NamedTuple):
    name: str
    dtype: str
    shape: list[int | Size]


class Callee:
    """One that has a graph and no engine compiles it at the first call."""

    def __init__(
        self, key: str, engine: Engine | None, primal: Primal | None, is_differentiable: bool
    ) -> None:
        self.key = key
        self.primal = primal
        self.is_differentiable = is_differentiable
        self._engine = engine
        self._gradients: dict[str, Callee] = {}
        # Of those that have one key, the first stands for all, and lives as long as any of them.
        first = _BY_KEY.setdefault(key, self)
        self._first = None if first is self else first

    @classmethod
    def of_module(cls, engine: Engine, primal: Primal | None, is_differentiable: bool) -> "Callee":
        if primal is None or primal.weight_bytes() > _MOST_HASHED_BYTES:
            return cls(uuid.uuid4().hex, engine, primal, is_differentiable)
        contents = repr((primal.__reduce__()[1], is_differentiable))
        digest = hashlib.sha256(contents.encode()).hexdigest()[:32]
        return cls(digest, engine, primal, is_differentiable)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            assert self.primal is not None
            self._engine = self.primal.build()
        return self._engine

    @cached_property
    def _ports(self) -> list[list[Port]]:
        source = self._engine or self.primal
        assert source is not None
        return [[Port(*port) for port in ports] for ports in source.typed_ports()]

    @property
    def inputs(self) -> list[Port]:
        return self._ports[0]

    @property
    def outputs(self) -> list[Port]:
        return self._ports[1]

    def gradient(self, wanted: Sequence[bool], used: Sequence[bool]) -> "Callee":
        """It takes the inputs, and then a gradient for each float output, of which the `used` ones
        count. Its last outputs are the gradients of the `wanted` inputs.
        """
        if self.primal is None or not self.is_differentiable:
            raise Error(
                "this module has no graph to differentiate; get it from `opweld.compile`, with"
                " `differentiable=True`, or detach its inputs"
            )
        key = f"{self.key}/{_digits(wanted)}-{_digits(used)}"
        if key not in self._gradients:
            primal = self.primal.gradient(_names(self.inputs, wanted), _names(self.outputs, used))
            self._gradients[key] = Callee(key, None, primal, is_differentiable=True)
        return self._gradients[key]


def _digits(flags: Sequence[bool]) -> str:
    return "".join("1" if flag else "0" for flag in flags)


def _names(ports: Sequence[Port], chosen: Sequence[bool]) -> list[str]:
    return [port.name for port, is_chosen in zip(ports, chosen, strict=True) if is_chosen]


def find(key: str) -> Callee:
    if callee := _BY_KEY.get(key):
        return callee
    # A backward pass that comes from PyTorch's cache names a gradient that nothing has asked for.
    forward, slash, flags = key.rpartition("/")
    if not slash:
        raise Error(
            f"this graph calls the opweld module {key}, which is not in this process; compile it"
            " again from the same source with the same options, or trace the graph again"
        )
    wanted, used = ([digit == "1" for digit in digits] for digits in flags.split("-"))
    return find(forward).gradient(wanted, used)

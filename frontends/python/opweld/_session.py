"""Calls that keep a module's state between them."""

import threading
from collections.abc import Callable
from typing import Any

from . import _native

# Puts inputs that come by position and by name in order.
Arrange = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]


def shapes_of(inputs: tuple[Any, ...]) -> list[list[int]]:
    """Each input is a tensor, or just a shape."""
    shapes = [list(getattr(given, "shape", given)) for given in inputs]
    for shape in shapes:
        if not all(0 <= size < 1 << 63 for size in shape):
            raise _native.Error(f"expected a tensor or its shape, but found {shape}")
    return shapes


class Session:
    """One sequence of calls. It is called as its module is, and its calls take turns."""

    def __init__(self, state: _native.Session, arrange: Arrange) -> None:
        self._state = state
        self._arrange = arrange
        self._turn = threading.Lock()

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        inputs = self._arrange(args, named) if named else args
        if any(getattr(tensor, "requires_grad", False) for tensor in inputs):
            raise _native.Error("a session has no gradient, but a tensor requires one; detach it")
        with self._turn:
            results = self._state.run(inputs)
        return results[0] if len(results) == 1 else results

    def memory_needed(self, /, *args: Any, **named: Any) -> int:
        """The bytes of its next call, with all its state. It takes the inputs or their shapes."""
        shapes = shapes_of(self._arrange(args, named))
        with self._turn:
            return self._state.memory_needed(shapes)

    @property
    def length(self) -> int:
        """How many entries its caches have: for a decoder, the tokens so far."""
        with self._turn:
            return self._state.length()

    def reset(self) -> None:
        """Forgets all its state. The next call may have another batch."""
        with self._turn:
            self._state.reset()

    def truncate(self, length: int) -> None:
        """Cuts its caches back to their first `length` entries."""
        with self._turn:
            self._state.truncate(length)

    def copy(self) -> "Session":
        """A session that goes on from here by itself."""
        with self._turn:
            return Session(self._state.copy(), self._arrange)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Session":
        return self.copy()

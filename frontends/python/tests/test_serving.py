"""A module's memory, and calls that another thread cancels."""

import threading

import numpy as np
import opweld
import pytest

TWO_PRODUCTS = "graph g(x: f32[m, n], w: f32[n, n]) -> (y) { y = matmul(matmul(x, w), w) }"
ENDLESS = """graph g(x: f32[n, n], count: i64[]) -> (y) {
  bound = bind_size(count, to=t)
  y = loop(x, trips=t, body=graph(i: i64[], old: f32[n, n]) -> (new) { new = matmul(old, old) })
}"""


def test_a_call_takes_what_it_said_and_gives_it_back():
    module = opweld.compile(TWO_PRODUCTS)
    x, w = np.ones((1000, 64), np.float32), np.ones((64, 64), np.float32)
    needed = module.memory_needed(x, w=(64, 64))
    assert needed >= 2 * x.nbytes
    module.memory_limit = needed - 1
    with pytest.raises(opweld.Error, match=f"{needed} bytes"):
        module(x, w)
    module.memory_limit = needed
    assert module(x, w).nbytes + module.memory_held == needed
    module.release_memory()
    assert module.memory_held == 0
    assert module(x, w)[0, 0] == 64 * 64


def test_bad_sizes():
    module = opweld.compile(TWO_PRODUCTS)
    with pytest.raises(opweld.Error, match="its shape"):
        module.memory_needed((-1, 2), (2, 2))
    with pytest.raises(opweld.Error, match="`w`"):
        module.memory_needed((1, 2))
    with pytest.raises(opweld.Error, match="bytes or None"):
        module.memory_limit = 1e9


def test_a_cancellation_stops_only_the_calls_in_its_block():
    module = opweld.compile(ENDLESS)
    x = np.zeros((512, 512), np.float32)
    with opweld.Cancellation() as cancellation:
        threading.Timer(0.05, cancellation.cancel).start()
        with pytest.raises(opweld.Cancelled):
            module(x, np.array(1 << 23))
        with pytest.raises(opweld.Cancelled):
            opweld.compile(TWO_PRODUCTS)
    assert not module(x, np.array(2)).any()

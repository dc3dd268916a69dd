"""Graphs that are built from Python."""

import numpy as np
import opweld
import pytest
from numpy.testing import assert_allclose, assert_array_equal

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def test_operators_mean_what_numpys_do():
    def formulas(x, y, w):
        is_chosen = ~(x < y) & (x >= -1) | (y > 1) ^ (x <= 0)
        return [(2 - x) * y / 3 + 1 / abs(y) ** 2, -x @ w, w[0] * x, is_chosen, x == y, x != 0]

    g = opweld.Graph()
    w = floats(4, 4)
    made = formulas(g.input("x", "f32", [..., 4]), g.input("y", np.float32, [4]), w)
    g.output(**{f"y{number}": value for number, value in enumerate(made)})
    x = floats(2, 3, 4)
    y = x[0, 0]
    for source in (g, str(g)):
        for found, expected in zip(opweld.compile(source)(x, y), formulas(x, y, w), strict=True):
            assert found.dtype == expected.dtype
            assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_ops_by_name_on_symbolic_sizes():
    g = opweld.Graph("my graph")
    x = g.input("x) {", "f32", ["row count", "n"])
    rows, n = x.shape
    low = x.slice(axis=-1, len=n // 2, name="low half")
    ramp = g.iota(len=n // 2).cast(to=np.float32)
    y = g.select(low > 0, low.exp() / n, ramp).reshape(shape=[rows * (n // 2)])
    g.output(y=y, top=x.argmax() + 1)
    assert (y.dtype, y.shape) == ("f32", (opweld.Size("row count") * (opweld.Size("n") // 2),))

    module = opweld.compile(str(g))
    assert list(module.inputs) == ["x) {"]
    for x in (floats(3, 5), floats(2, 8)):
        low = x[:, : x.shape[1] // 2]
        y, top = module(x)
        expected = np.where(low > 0, np.exp(low) / x.shape[1], np.arange(low.shape[1]))
        assert_allclose(y, expected.ravel(), rtol=1e-6)
        assert_array_equal(top, x.argmax(1) + 1)


def test_branches_and_loops_read_outer_values():
    g = opweld.Graph()
    x = g.input("x", "f64", ["n"])

    def step(body, trip, old):
        new = body.cond(trip < 2, lambda _: old * x, lambda _: old + x)
        return new, new.reduce_sum()

    last, sums = g.loop("n", step, x)
    g.output(last=last, sums=sums)
    x = np.array([1.0, 2.0, 3.0])
    last, sums = opweld.compile(g)(x)
    assert_array_equal(last, x**3 + x)
    assert_array_equal(sums, [(x**2).sum(), (x**3).sum(), (x**3 + x).sum()])


def test_a_mistake_is_raised_where_it_is_made():
    g = opweld.Graph()
    x = g.input("x", "f32", ["n", 3])
    ids = g.input("ids", "u8", ["n"])
    foreign = opweld.Graph().input("x", "f32", [3])
    for mistake, message in [
        (lambda: x @ x.transpose(perm=[1, 0]).slice(axis=0, len=2), "matmul"),
        (lambda: x + ids, "u8"),
        (lambda: ids * 0.5, "0.5 is no u8"),
        (lambda: ids + 256, "256 is no u8"),
        (lambda: x + foreign, "belongs to another graph"),
        (lambda: x.softmax(axes=1), "did you mean `axis`"),
        (lambda: x if x > 0 else -x, "use `select`"),
        (lambda: opweld.compile(g), "has no outputs"),
    ]:
        with pytest.raises(opweld.Error, match=message):
            mistake()
    with pytest.raises(AttributeError, match="no op `softmx`; did you mean `softmax`"):
        x.softmx()

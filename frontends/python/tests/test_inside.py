"""Explanations, profiles and dumps."""

import json
import pickle

import numpy as np
import opweld
import pytest
import torch
from opweld import _native
from torch.testing import assert_close

from compiling import compiled, fresh  # noqa: F401  (a fixture)

LAYER = """graph layer(x: f32[rows, 64], w: f32[64, 32]) -> (y) {
  normed = rms_norm(x)
  y = relu(matmul(normed, w))
}"""


def explained(capfd, *arguments):
    assert _native.command(["opweld", "explain", *map(str, arguments), "--json"])
    return json.loads(capfd.readouterr().out)


def test_an_explanation_is_the_commands(tmp_path, capfd):
    path = tmp_path / "layer.ow"
    path.write_text(LAYER)
    expected = explained(capfd, path, "--hint", "rows=500", "--precision", "bf32")
    samples = {"x": np.ones((500, 64), np.float32), "w": np.ones((64, 32), np.float32)}
    for options in ({"hint": {"rows": 500}}, {"inputs": samples, "differentiable": False}):
        module = opweld.compile(path, precision="bf32", **options)
        assert module.explain() == expected
        copied = pickle.loads(pickle.dumps(module)).explain()
        assert copied["launches"][-1]["estimated_ms"] == expected["launches"][-1]["estimated_ms"]


def test_a_graph_that_is_not_kept_is_read_again(tmp_path, capfd):
    g = opweld.Graph()
    g.output(y=g.constant(np.ones((1024, 512), np.float32)).gather(g.input("ids", "i64", ["n"])))
    path = tmp_path / "table.ow"
    path.write_text(str(g))
    module = opweld.compile(path, differentiable=False)
    assert module.explain() == explained(capfd, path)

    path.write_text(LAYER)
    with pytest.raises(opweld.Error, match="has changed since"):
        module.explain()
    module.save(tmp_path / "table.owa")
    with pytest.raises(opweld.Error, match="no graph to explain"):
        opweld.load(tmp_path / "table.owa").explain()


def test_a_profile_has_each_launch():
    module = opweld.compile(LAYER)
    launches = module.profile(np.ones((100, 64), np.float32), w=torch.ones(64, 32))
    assert [own["kind"] for own in launches] == [
        own["kind"] for own in module.explain()["launches"]
    ]
    assert all(own["median_ms"] > 0 for own in launches)
    assert launches[-1]["flops"] >= 2 * 100 * 64 * 32


def test_pytorchs_profiler_sees_the_launches():
    module = opweld.compile(LAYER)
    x, w = torch.randn(512, 64), torch.randn(64, 32)

    def accumulate(total, x):
        return total.add_(x.softmax(1))

    step = compiled(accumulate)
    total = step(torch.zeros_like(x), x)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profile:
        with torch.profiler.record_function("outer"):
            y = module(x, w)
        step(total, x)
    assert_close(y, module(x, w))
    assert_close(total, 2 * x.softmax(1))

    events = [event for event in profile.events() if event.name.startswith("opweld::")]
    names = [f"opweld::{own['kind']} {own['name']}" for own in module.profile(x, w)]
    assert [event.name for event in events[: len(names)]] == names
    assert events[len(names)].name.startswith("opweld::row")
    assert all(event.cpu_parent.name == "outer" for event in events[: len(names)])
    assert events[len(names) - 1].cpu_time > 0


@pytest.mark.filterwarnings("ignore:opweld lacks")
def test_a_dump_has_each_graph_and_each_fallback(tmp_path):
    def function(x):
        return x.exp().cumprod(0).sin()

    x = torch.randn(5)
    assert_close(compiled(function, fallback=True, dump=tmp_path / "dump")(x), function(x))
    (fallback,) = (tmp_path / "dump/fallbacks.txt").read_text().splitlines()
    assert fallback == f"aten.cumprod.default at {__file__}:{function.__code__.co_firstlineno + 1}"
    for number, op in enumerate(("exp", "sin")):
        path = tmp_path / f"dump/graph_{number}.ow"
        module = opweld.compile(path)
        assert_close(module(x), getattr(x, op)())
        assert json.loads(path.with_suffix(".explain.json").read_text()) == module.explain()
        assert f"computes: {op}" in path.with_suffix(".explain.txt").read_text()

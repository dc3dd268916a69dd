"""Programs of `torch.export`, compiled whole, against the eager modules that they came from."""

import copy
from typing import NamedTuple

import numpy as np
import opweld
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional
from torch.testing import assert_close

from compiling import command

BATCH = Dim("batch", max=64)
LENGTH = Dim("length", min=3, max=32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.randn(32, 16), persistent=False)

    def forward(self, ids):
        return self.head(self.layer(self.embedding(ids) + self.positions[: ids.shape[1]]))


@pytest.fixture(scope="module")
def tagger():
    model = Tagger().eval()
    return model, export(model, (tokens(2, 5),), dynamic_shapes=[{0: BATCH, 1: LENGTH}])


def tokens(*shape):
    return torch.randint(20, shape)


def test_one_artifact_serves_every_size_in_range(tagger, tmp_path):
    model, program = tagger
    opweld.compile(program).save(tmp_path / "tagger.owa")
    module = opweld.load(tmp_path / "tagger.owa")
    assert module.inputs == {"ids": "i64[batch, length]"}
    assert module.outputs == {"output": "f32[batch, length, 20]"}
    for ids in (tokens(1, 3), tokens(7, 32)):
        assert_close(module(ids), model(ids))
    for ids, limit in ((tokens(65, 3), "batch <= 64"), (tokens(1, 2), "length >= 3")):
        with pytest.raises(opweld.Error, match=f"exported for {limit}"):
            module(ids)


def test_the_usual_keywords(tagger):
    model, program = tagger
    ids = tokens(1, 9)
    fixed = opweld.compile(program, dim={"ids_0": 1}, hint={"length": 9}, precision="bf32")
    assert fixed.inputs == {"ids": "i64[1, length]"}
    assert {own["precision"] for own in fixed.explain()["contractions"]} == {"bf32"}
    assert 0 < (fixed(ids) - model(ids)).norm() < 0.02 * model(ids).norm()


def test_the_command_reads_a_saved_program(tagger, tmp_path, monkeypatch):
    model, program = tagger
    monkeypatch.chdir(tmp_path)
    torch.export.save(program, "tagger.pt2")
    ids = tokens(3, 4)
    np.savez("in.npz", ids=ids)
    assert command(monkeypatch, "compile", "tagger.pt2", "-o", "tagger.owa") == 0
    assert command(monkeypatch, "run", "tagger.owa", "--inputs", "in.npz", "--out", "y.npy") == 0
    assert_close(torch.from_numpy(np.load("y.npy")), model(ids))


def test_tied_weights_are_stored_once(tmp_path):
    first, second = nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False)
    second.weight = first.weight
    model = nn.Sequential(first, nn.ReLU(), second)
    x = torch.randn(4, 256)
    torch.export.save(export(model, (x,)), tmp_path / "tied.pt2")
    module = opweld.compile(tmp_path / "tied.pt2")
    module.save(tmp_path / "tied.owa")
    assert (tmp_path / "tied.owa").stat().st_size < 1.5 * first.weight.nbytes
    assert_close(module(x), model(x))


def test_nested_arguments_and_results_are_named_by_their_keys():
    class Pair(NamedTuple):
        low: torch.Tensor
        count: int

    class Model(nn.Module):
        def forward(self, x, steps, fixed, *, extras):
            x.mul_(fixed)
            return {
                "sum": x + extras["biases"][1] * steps,
                "pair": Pair(x.min(), x.shape[0]),
                "no": None,
            }

    def arguments(size, steps):
        return (torch.randn(size), steps, 2.0), {"extras": {"biases": list(torch.randn(2, 1))}}

    shapes = [{0: Dim.DYNAMIC}, Dim.DYNAMIC, None, {"biases": [None, None]}]
    module = opweld.compile(export(Model(), *arguments(3, 4), dynamic_shapes=shapes))
    assert list(module.inputs) == ["x", "steps", "extras_biases_0", "extras_biases_1"]
    assert list(module.outputs) == ["sum", "pair_low", "pair_count", "new_x"]
    args, named = arguments(5, 7)
    found = module(args[0], torch.tensor(7), *named["extras"]["biases"])
    expected = Model()(*args, **named)
    assert_close(found, (expected["sum"], expected["pair"].low, torch.tensor(5), args[0]))


def test_derived_sizes_from_a_file(tmp_path):
    class Model(nn.Module):
        def forward(self, odd, longer):
            return odd[1:].reshape(-1, 2).sum(1) * longer[3:] / odd.shape[0] ** 0.5

    n = Dim("n", max=50)
    shapes = [{0: 2 * n + 1}, {0: n + 3}]
    program = export(Model(), (torch.randn(9), torch.randn(7)), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "derived.pt2")
    module = opweld.compile(str(tmp_path / "derived.pt2"))
    inputs = torch.randn(13), torch.randn(9)
    assert_close(module(*inputs), Model()(*inputs))
    for odd, longer, message in ((14, 9, "multiple of 2"), (13, 8, "longer"), (103, 54, "<=")):
        with pytest.raises(opweld.Error, match=message):
            module(torch.randn(odd), torch.randn(longer))


def test_a_size_for_which_python_would_have_branched_is_refused(tmp_path):
    model = Function(lambda x: x + 1 if x.shape[1] % 2 == 0 and x.shape[0] < x.shape[1] else -x)
    program = export(model, (torch.randn(2, 4),), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    torch.export.save(program, tmp_path / "even.pt2")
    for module in map(opweld.compile, (program, tmp_path / "even.pt2")):
        for x in (torch.randn(1, 4), torch.randn(5, 8)):
            assert_close(module(x), model(x))
        for shape, condition in (((2, 7), "x_1 % 2 == 0"), ((6, 6), "x_0 < x_1")):
            with pytest.raises(opweld.Error, match=f"exported for {condition}"):
                module(torch.randn(shape))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.register_buffer("keys", torch.zeros(1, 12, 8))
        self.register_buffer("position", torch.tensor(0))
        # Hugging Face's caches are updated under a second name too, which is no buffer's.
        self.cache = [self.keys]
        self.register_buffer("scale", torch.tensor([1.0, -0.0]))

    def forward(self, x):
        places = self.position + torch.arange(x.shape[1])
        self.cache[0].index_copy_(1, places, self.project(x))
        self.position += x.shape[1]
        self.scale.mul_(0.5)
        mask = torch.arange(12) <= places[:, None]
        keys = self.cache[0]
        return functional.scaled_dot_product_attention(x, keys, keys, mask) * self.scale[0]


def test_updated_buffers_are_the_state_of_a_session(tmp_path):
    model = Decoder()
    program = export(copy.deepcopy(model), (torch.randn(1, 3, 8),), dynamic_shapes=[{1: Dim.AUTO}])
    opweld.compile(program).save(tmp_path / "decoder.owa")
    module = opweld.load(tmp_path / "decoder.owa")
    assert (list(module.inputs), list(module.outputs)) == (["x"], ["output"])
    session = module.session()
    for _ in range(2):
        eager = copy.deepcopy(model)
        for length in (4, 1, 2):
            x = torch.randn(1, length, 8)
            assert_close(session(x), eager(x))
        session.reset()


def test_batch_norm_in_training_keeps_its_statistics():
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x), self[1].running_var + self[1].num_batches_tracked

    model = Model(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))
    session = opweld.compile(export(copy.deepcopy(model), (torch.randn(2, 2, 5, 5),))).session()
    for x in torch.randn(3, 2, 2, 5, 5):
        assert_close(session(x), model(x))


def branching(x):
    def long(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    return torch.cond(x.shape[0] > 4, long, lambda x: x * x.shape[0], (x,))


def looping(x):
    def step(count, y):
        return count + 1, y * 2 + x

    return torch.while_loop(lambda _, y: y.abs().sum() < 9, step, (torch.tensor(0), x.clone()))


def masking(x):
    chosen = x[x > 0]
    count = (x < 0).sum().item()
    return chosen.cumsum(0) * x.max().item(), torch.arange(count) - chosen.shape[0]


def resizing(x):
    image = x[None, None, :, None] * x
    return [
        functional.interpolate(image, scale_factor=factor, mode=mode)
        for factor, mode in ((2, "nearest"), (1.7, "bilinear"))
    ]


@pytest.mark.parametrize("function", [branching, looping, masking, resizing])
def test_what_python_would_decide_is_in_the_graph(function):
    program = export(Function(function), (torch.randn(6),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    module = opweld.compile(program)
    for x in (torch.randn(3), torch.rand(7), -torch.rand(7), torch.full([5], 9.0)):
        assert_close(module(x), function(x))


def test_strides_mean_what_they_did_in_the_example():
    model = Function(lambda x: (x.T + 1).as_strided((2, 3), (1, 4), 1))
    x = torch.randn(4, 3)
    assert_close(opweld.compile(export(model, (x,)))(x), model(x))


def test_what_cannot_be_compiled_is_named(tmp_path):
    program = export(Function(lambda x: x.lgamma()), (torch.rand(3),))
    with pytest.raises(opweld.Error, match=r"aten\.lgamma.* at .*test_export\.py:\d+; write"):
        opweld.compile(program)
    (tmp_path / "text.pt2").write_text("hello")
    for name, message in (("text.pt2", "is no archive"), ("absent.pt2", "cannot read")):
        with pytest.raises(opweld.Error, match=message):
            opweld.compile(tmp_path / name)
    with pytest.raises(TypeError, match=r"pass `torch\.export\.export"):
        opweld.compile(nn.ReLU())

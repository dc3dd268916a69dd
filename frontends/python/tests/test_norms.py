"""`opweld.torch`'s norms against `torch.nn`'s in float64."""

import copy
import itertools
import pickle

import opweld
import pytest
import torch
from opweld.torch import LayerNorm, RMSNorm, norms
from torch.testing import assert_close

CASES = [
    (RMSNorm, 33, {"eps": 1e-6}),
    (RMSNorm, (3, 5), {"eps": 0.1, "elementwise_affine": False}),
    (LayerNorm, 33, {}),
    (LayerNorm, (3, 5), {"bias": False}),
]


@pytest.fixture
def at_every_size(monkeypatch):
    monkeypatch.setattr(norms, "_SMALL_LAYER_NORM", -1)
    monkeypatch.setattr(norms, "_SMALL_RMS_NORM", -1)


@pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
def test_small_tensors_are_left_to_pytorch(kind):
    before = opweld.stats()["compiles"]
    for rows, compiles in ((3, 0), (9000, 1)):
        x = torch.randn(rows, 37)
        with torch.no_grad():
            assert_close(kind(37)(x), getattr(torch.nn, kind.__name__)(37)(x))
        assert opweld.stats()["compiles"] == before + compiles


@pytest.mark.usefixtures("at_every_size")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "shape", "options"), CASES)
def test_values_and_gradients(kind, shape, options, dtype):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind.__name__)(shape, **options, dtype=dtype)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = kind(shape, **options, dtype=dtype)
    ours.load_state_dict(theirs.state_dict())
    for rows in ((), (0,), (4, 7)):
        x, dy = torch.randn(2, *rows, *ours.normalized_shape, 2, dtype=dtype)[..., 0]
        results = []
        for norm, wide in ((pickle.loads(pickle.dumps(ours)), dtype), (theirs, torch.float64)):
            norm, own = copy.deepcopy(norm).to(wide), x.to(wide).requires_grad_()
            y = norm(own)
            gradients = torch.autograd.grad(y, [own, *norm.parameters()], dy.to(wide))
            results.append([result.to(dtype) for result in (y, *gradients)])
        assert_close(*results)


@pytest.mark.usefixtures("at_every_size")
@pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
def test_it_compiles_once_each_way(kind):
    before, modes = (
        opweld.stats()["compiles"],
        (torch.enable_grad, torch.no_grad, torch.inference_mode),
    )
    for rank, mode, autocast in itertools.product(range(5), modes, (False, True)):
        norm, x = kind(40), torch.randn(*range(2, 2 + rank), 40, requires_grad=autocast)
        with mode(), torch.autocast("cpu", enabled=autocast):
            y = norm(x)
        assert_close(y, getattr(torch.nn, kind.__name__)(40)(x))
        if y.requires_grad:
            y.sum().backward()
    assert opweld.stats()["compiles"] == before + 2


@pytest.mark.usefixtures("at_every_size")
@pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
def test_it_goes_where_pytorchs_does(kind):
    norm, x = kind(6, dtype=torch.float64), torch.randn(3, 6, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(norm, x.requires_grad_())
    assert_close(torch.vmap(norm)(x), norm(x))
    assert_close(torch.compile(norm, backend="opweld", fullgraph=True)(x), norm(x))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        norm(x.T)

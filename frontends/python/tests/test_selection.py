"""Sorts, masks, branches and recurrent layers in the PyTorch back end, against eager."""

import pytest
import torch
from torch.testing import assert_close

from compiling import compiled, fresh  # noqa: F401  (a fixture)


def check(function, *inputs, dynamic=None):
    """`function` gives a list. Its first result's gradient is checked too."""
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True, allow_rnn=True
    ):
        ours = compiled(function, dynamic)
        for x in inputs:
            x.requires_grad_()
            found, expected = ours(x), function(x)
            assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
            upstream = torch.randn_like(expected[0])
            gradients = [torch.autograd.grad(own[0], x, upstream) for own in (found, expected)]
            assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_sorts_and_top_k(dynamic):
    def chosen(x):
        ties = x.round().sort(dim=0, descending=True, stable=True)
        return [*x.topk(3), *x.sort(1), *ties, *x.topk(2, dim=0, largest=False), x.argsort(1)]

    check(chosen, torch.randn(4, 9, 5), torch.randn(3, 70, 6), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_masks_choose_as_many_as_each_call_has(dynamic):
    def chosen(x):
        is_large = x > 1
        updated = x.clone()
        updated[is_large] = x[is_large] * 2
        rows = x[:, x[0] > 0]
        return [x[is_large].exp(), is_large.nonzero() + 1, rows, updated, x.masked_select(x[0] < 0)]

    check(chosen, torch.randn(5, 7), torch.randn(5, 7), torch.zeros(5, 7), dynamic=dynamic)


def test_cond_takes_either_branch():
    def either(x):
        return [torch.cond(x.sum() > 0, lambda x: x.sin() @ x.T, lambda x: x @ x.T.exp(), [x]) + 1]

    check(either, torch.rand(3, 4), -torch.rand(3, 4))


def test_while_loop_runs_until_its_condition_fails():
    def doubled(x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2,), (x,))[0]

    ours = compiled(doubled)
    assert ours(torch.ones(3)).tolist() == [64] * 3
    assert ours(torch.full((3,), 50.0)).tolist() == [50] * 3


@pytest.mark.parametrize("bias", [False, True])
def test_an_lstm_runs_and_trains(bias):
    lstm = torch.nn.LSTM(5, 6, num_layers=2, bias=bias, batch_first=True, bidirectional=True)

    def run(x):
        y, (hidden, cell) = lstm(x)
        return y, hidden, cell

    with torch._dynamo.config.patch(allow_rnn=True):
        ours = compiled(run)
        for x in torch.randn(3, 7, 5), torch.randn(2, 11, 5):
            results = ours(x), run(x)
            assert_close(*results, rtol=1e-4, atol=1e-5)
            upstream = [torch.randn_like(result) for result in results[1]]
            gradients = [
                torch.autograd.grad(own, [*lstm.parameters()], upstream) for own in results
            ]
            assert_close(*gradients, rtol=1e-4, atol=1e-5)
            with torch.no_grad():
                assert_close(ours(x), run(x), rtol=1e-4, atol=1e-5)

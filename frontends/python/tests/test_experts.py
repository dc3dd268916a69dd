"""The ops of a mixture of experts against eager. `test_manual.py` trains a whole model."""

import pytest
import torch
from torch.testing import assert_close

from compiling import compiled, fresh  # noqa: F401


def ends(*counts):
    return torch.tensor(counts).cumsum(0).int()


def with_gradients(function, a, b, ends):
    y = function(a, b, ends)
    return y, *torch.autograd.grad(y, (a, b), y.detach().cos())


@pytest.mark.parametrize(("a", "b"), [((40, 8), (4, 8, 16)), ((4, 16, 8), (8, 40))])
def test_each_form_and_its_gradients(a, b):
    a, b = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in (a, b))
    ours = compiled(lambda *args: torch._grouped_mm(*args))
    for counts in ((8, 0, 24, 8), (0, 0, 0, 40)):
        inputs = a, b, ends(*counts)
        assert_close(with_gradients(ours, *inputs), with_gradients(torch._grouped_mm, *inputs))


@torch.no_grad()
def test_one_graph_serves_few_rows_and_many():
    weights = torch.randn(3, 24, 16, dtype=torch.bfloat16)

    def product(x, ends):
        return torch._grouped_mm(x, weights.mT, ends)

    ours = compiled(product, dynamic=True)
    for counts in ((7, 0, 4), (0, 1, 1), (1, 450, 3)):
        # The last rows are in no group, and eager leaves their results unwritten.
        x = torch.randn(sum(counts) + 2, 16, dtype=torch.bfloat16)
        x[0] = torch.nan
        expected = product(x, ends(*counts))
        expected[-2:] = 0
        assert_close(ours(x, ends(*counts)), expected, equal_nan=True)


def test_histograms():
    def counted(x):
        return x.histc(7, -1, 2), x.histc(5), x[:1].histc(4), x.floor().histc(4, 0, 3)

    x = torch.randn(300)
    assert_close(compiled(counted)(x), counted(x))

"""What a forward pass saves for its backward pass, and when that is freed."""

import weakref

import torch
from opweld.torch import runner
from torch.nn import functional
from torch.testing import assert_close

from compiling import compiled, fresh  # noqa: F401  (a fixture)


def saved_by(function, *inputs):
    """A call's result, and the tensors of many elements that it saves."""
    saved = []

    def keep(x):
        saved.append(x)
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        y = function(*inputs)
    return y, [x for x in saved if x.numel() > 1000]


def test_a_dear_op_is_saved_and_a_cheap_one_computed_again():
    x, w = (torch.rand(5000).requires_grad_() for _ in range(2))
    for exponent, count in ((2, 2), (2.2, 3)):
        torch._dynamo.reset()
        y, saved = saved_by(compiled(lambda x, w, p=exponent: (x**p * w).sum()), x, w)
        assert len(saved) == count
        assert_close(torch.autograd.grad(y, w)[0], x**exponent)


def test_cross_entropy_saves_only_its_logits():
    logits, labels = torch.randn(20, 300, requires_grad=True), torch.randint(300, (20,))
    labels[3] = -100
    loss, saved = saved_by(compiled(functional.cross_entropy), logits, labels)
    assert [x.data_ptr() for x in saved] == [logits.data_ptr()]
    expected = functional.cross_entropy(logits, labels)
    assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))


def test_a_long_backward_pass_frees_what_it_is_done_with(monkeypatch):
    def f(x, weights):
        for w in weights:
            x = (x @ w).tanh()
        return x.sum()

    inputs, live = [], []
    as_function = runner.Runner.as_function

    def watched(self):
        function = as_function(self)

        def call(tensors, into):
            live.append(sum(storage() is not None for storage in inputs))
            results = function(tensors, into)
            if len(live) == 1:
                inputs.extend(weakref.ref(y.untyped_storage()) for y in results if y.dim() == 2)
            return results

        return call

    monkeypatch.setattr(runner.Runner, "as_function", watched)
    x = torch.randn(1 << 19, 8, requires_grad=True)
    weights = [(torch.randn(8, 8) / 3).requires_grad_() for _ in range(6)]
    found = torch.autograd.grad(compiled(f)(x, weights), [x, *weights])
    assert live[1] >= 6
    assert live[-1] <= 2
    expected = torch.autograd.grad(f(x.double(), [w.double() for w in weights]), [x, *weights])
    for own, exact in zip(found, expected, strict=True):
        assert (own - exact).norm() < 1e-4 * exact.norm()

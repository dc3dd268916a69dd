"""A module's call inside a function that PyTorch traces."""

import gc
import json

import opweld
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close

from compiling import compiled, fresh  # noqa: F401

NORM = """graph norm(x: f32[..., n], gain: f32[n]) -> (y, root) {
  y = rms_norm(x, gain, eps=1e-6)
  root = sqrt(abs(x))
}"""
HALVES = """graph halves(x: f32[m, n]) -> (y, count) {
  y = mul(slice(x, axis=1, len=n / 2), silu(slice(x, axis=1, start=n - n / 2, len=n / 2)))
  count = reduce_sum(cast(gt(x, 0), to=i64))
}"""


def eager_norm(x, gain):
    return functional.rms_norm(x, gain.shape, gain, 1e-6), x.abs().sqrt()


def block(norm, x, gain):
    # The root's slope is infinite at 0, but nothing uses it.
    y, _ = norm(x.relu(), gain=gain)
    return y.sin()


def launches(folder):
    pages = sorted(folder.glob("*.explain.json"))
    return [len(json.loads(page.read_text())["launches"]) for page in pages]


@pytest.mark.parametrize("backend", ["aot_eager", "opweld"])
def test_one_trace_serves_every_size_forward_and_backward(backend):
    norm = opweld.compile(NORM)
    function = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for stance, shape in (("default", (2, 3, 8)), ("fail_on_recompile", (5, 7, 4))):
        x = torch.randn(shape, requires_grad=True)
        gain = torch.randn(shape[-1], requires_grad=True)
        with torch.compiler.set_stance(stance):
            found = function(norm, x, gain)
        expected = block(eager_norm, x, gain)
        assert_close(found, expected)
        gradients = [torch.autograd.grad(y.sum(), (x, gain)) for y in (found, expected)]
        assert_close(*gradients)


def test_inductor_calls_it():
    # With no op of its own to generate, Inductor needs no C++ compiler.
    norm = opweld.compile(NORM)
    x = torch.randn(3, 8, requires_grad=True)
    gain = torch.randn(8)
    found = torch.compile(norm, fullgraph=True)(x, gain)
    expected = eager_norm(x, gain)
    assert_close(found, expected)
    seeds = list(torch.randn(2, 3, 8))
    assert_close(*(torch.autograd.grad(y, x, seeds) for y in (found, expected)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_fuses_with_its_neighbours(dynamic, tmp_path):
    x = torch.randn(2, 3, 64)
    gain = torch.randn(64)
    found = compiled(block, dynamic, dump=tmp_path)(opweld.compile(NORM), x, gain)
    assert_close(found, block(eager_norm, x, gain))
    assert launches(tmp_path) == [1]


@pytest.mark.parametrize("backend", ["eager", "opweld"])
def test_sizes_that_are_formulas(backend):
    halves = opweld.compile(HALVES)

    def function(x):
        y, count = halves(x.T)
        return y.flatten() + y.shape[1], count

    traced = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for x in (torch.randn(7, 3), torch.randn(10, 4)):
        half = len(x) // 2
        expected = x.T[:, :half] * functional.silu(x.T[:, -half:])
        assert_close(traced(x), (expected.flatten() + half, (x > 0).sum()))


def test_an_inlined_module_keeps_its_weights_policy_and_gradient():
    text = """
    function through(x) -> (y) { y = round(x) } gradient { grad_x = grad_y }
    graph f(x: f32[n, 8], w: f32[8, 8]) -> (y) { y = matmul(add(through(x), 257), w) }"""
    w = torch.randn(8, 8)
    module = opweld.compile(text, precision="bf32", weights={"w": w})
    x = torch.randn(3, 8, requires_grad=True)
    y = compiled(lambda x: module(x * 2))(x)
    y.backward(torch.ones_like(y))
    narrow = w.bfloat16().float()
    assert_close(y, ((x * 2).round() + 257).bfloat16().float() @ narrow)
    assert_close(x.grad, 2 * narrow.sum(1).expand(3, 8))


def test_each_of_two_modules_with_one_signature_is_itself():
    function = torch.compile(lambda op, x: op(x), backend="eager", fullgraph=True)
    x = torch.randn(3)
    for name in ("sin", "cos", "sin"):
        op = opweld.compile(f"graph f(x: f32[n]) -> (y) {{ y = {name}(x) }}")
        assert_close(function(op, x), getattr(x, name)())
        del op
        gc.collect(0)


def test_a_module_that_cannot_be_inlined_is_called(tmp_path):
    opweld.compile(NORM).save(tmp_path / "norm.owa")
    norm = opweld.load(tmp_path / "norm.owa")
    largest = opweld.compile("""graph f(x: f32[n]) -> (y) {
      count = bind_size(reduce_sum(cast(gt(x, 0), to=i64)), to=k)
      y = gather(x, argsort(x, axis=0, descending=true, len=k))
    }""")

    def function(x, gain):
        return largest(block(norm, x, gain) - 0.1).cumsum(0)

    x, gain = torch.randn(2, 16)
    found = torch.compile(function, backend="opweld", fullgraph=True, options={"fallback": False})
    y = block(eager_norm, x, gain) - 0.1
    assert_close(found(x, gain), y[y > 0].sort(descending=True).values.cumsum(0))


def test_make_fx_and_export_record_the_call():
    norm = opweld.compile(NORM)

    class Block(torch.nn.Module):
        def forward(self, x, gain):
            return block(norm, x, gain)

    examples = tuple(torch.randn(2, 8))
    x, gain = torch.randn(2, 8)
    program = torch.export.export(Block(), examples)
    for traced in (make_fx(Block())(*examples), program.module(), opweld.compile(program)):
        assert_close(traced(x, gain), block(eager_norm, x, gain))


def test_a_wrong_input_is_named_while_tracing():
    function = torch.compile(opweld.compile(NORM), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match=r"`gain`: expected f32\[8\], but found f32\[4\]"):
        function(torch.randn(2, 8), torch.randn(4))

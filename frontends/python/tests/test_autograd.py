"""PyTorch's autograd through the call of a module."""

import copy

import numpy as np
import onnx.parser
import opweld
import pytest
import torch
from torch.testing import assert_close

LAYER = """graph f(x: f64[n, 4], w: f64[4, 3]) -> (y, order, root) {
  y = tanh(matmul(x, w))
  order = cast(x, to=i32)
  root = sqrt(abs(x))
}"""


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("backend", [None, "interp"])
def test_first_and_second_derivatives_match_finite_differences(backend):
    module = opweld.compile(LAYER, backend=backend)
    inputs = leaves((2, 4), (4, 3))
    assert torch.autograd.gradcheck(lambda x, w: module(x, w)[::2], inputs)
    assert torch.autograd.gradgradcheck(lambda x, w: module(w=w, x=x)[0], inputs)


def test_an_unused_output_with_an_infinite_slope_does_no_harm():
    x = torch.zeros(2, 4, dtype=torch.float64, requires_grad=True)
    w = np.ones((4, 3))
    y, order, _ = opweld.compile(LAYER)(x, w)
    w[:] = 5
    y.sum().backward()
    assert_close(x.grad, torch.full_like(x, 3))
    assert not order.requires_grad


def test_each_gradient_is_compiled_once():
    module = opweld.compile("graph f(x: f32[n]) -> (y) { y = mul(x, x) }")
    before = opweld.stats()["compiles"]
    for size in (2, 5):
        (x,) = leaves(size, dtype=torch.float32)
        (x + module(x)).sum().backward()
        assert_close(x.grad, 1 + 2 * x)
    assert opweld.stats()["compiles"] == before + 1
    assert_close(torch.func.grad(lambda x: module(x).sum())(x), 2 * x)


def test_a_copy_keeps_its_gradient_and_its_policy():
    text = "graph f(x: f32[n, 8], w: f32[8, 8]) -> (y) { y = matmul(x, w) }"
    x, w, dy = leaves((3, 8), (8, 8), (3, 8), dtype=torch.float32)
    module = copy.deepcopy(opweld.compile(text, precision="op:y=bf32", weights={"w": w}))
    module(x).backward(dy)
    assert_close(x.grad, dy.bfloat16().float() @ w.bfloat16().float().T)


def test_an_onnx_model_whose_shape_an_input_decides():
    text = "g (float[n] x, int64[1] s) => (float[?] y) { e = Expand(x, s) y = Sin(e) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    (x,) = leaves(1, dtype=torch.float32)
    opweld.compile(model)(x, np.array([3])).sum().backward()
    assert_close(x.grad, 3 * x.cos())


def test_no_gradient_is_lost_in_silence(tmp_path):
    text = "graph f(x: f32[n]) -> (y) { y = neg(x) }"
    module = opweld.compile(text)
    module.save(tmp_path / "f.owa")
    (x,) = leaves(2, dtype=torch.float32)
    for graphless in (opweld.load(tmp_path / "f.owa"), opweld.compile(text, differentiable=False)):
        y = graphless(x)
        assert_close(y, -x)
        with pytest.raises(opweld.Error, match="no graph to differentiate"):
            y.sum().backward()
    with pytest.raises(opweld.Error, match="`run_into` has no gradient"):
        module.run_into({"y": torch.empty(2)}, x)
    with torch.no_grad():
        assert_close(module.run_into({"y": torch.empty(2)}, x), -x)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(module, (torch.ones(2),), (torch.ones(2),))

"""Sessions on the caches that exporters write, against those that are passed by hand."""

import copy

import numpy as np
import onnx
import onnxruntime
import opweld
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from test_onnx_runtime import f32, i32, i64, model_of

GROUPED = model_of(
    """(float[b, s, 128] qkv, float[b, 2, p, 16] past_k, float[b, 2, p, 16] past_v, int32[b] lens,
        int64[b, t] mask) => (float[b, s, 64] y, float[b, 2, ?, 16] present_k,
        float[b, 2, ?, 16] present_v) {
        length = Shape<start=1>(mask)
        total = Cast<to=6>(length)
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2,
            do_rotary=1>(qkv, "", "", past_k, past_v, lens, total, cos, sin)
    }""",
    cos=f32(99, 8),
    sin=f32(99, 8),
)
RUNNING_SUM = """graph g(x: f32[n], past: f32[t]) -> (y, present) {
    present = concat(past, x, axis=0)
    y = reduce_sum(present)
}"""


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), ("f16", 2e-2)])
def test_grouped_queries_on_sequences_of_unequal_length(dtype, tolerance):
    oracle = onnxruntime.InferenceSession(GROUPED.SerializeToString())
    session = opweld.compile(GROUPED, state="auto", state_dtype=dtype).session()
    keys = values = f32(2, 2, 0, 16)
    lengths = np.array([60, 41])
    for new in [60] + [1] * 7:
        mask = i64(np.arange(lengths[0]) < lengths[:, None])
        inputs = {"qkv": f32(2, new, 128), "lens": i32(lengths - 1), "mask": mask}
        expected, keys, values = oracle.run(None, {**inputs, "past_k": keys, "past_v": values})
        found = session(**inputs)
        # What follows the end of the shorter prompt has no meaning.
        np.testing.assert_allclose(found[:, :41], expected[:, :41], tolerance, tolerance)
        lengths += 1
    assert session.length == 67


def test_tensor_scatter():
    model = onnx.parser.parse_model(
        """<ir_version: 11, opset_import: ["" : 24]>
        g (float[b, 2, s, 4] x, int64[b] at, float[b, 2, 6, 4] cache)
            => (float y, float[b, 2, 6, 4] updated) {
            updated = TensorScatter(cache, x, at)
            y = ReduceL1<keepdims=0>(updated)
        }"""
    )
    session = opweld.compile(model, state="cache=updated").session()
    cache = np.zeros((2, 2, 6, 4), np.float32)
    for new, starts in [(3, [0, 0]), (1, [3, 2]), (2, [4, 1])]:
        inputs = {"x": f32(2, 2, new, 4), "at": i64(starts)}
        expected, cache = ReferenceEvaluator(model).run(None, {**inputs, "cache": cache})
        np.testing.assert_allclose(session(**inputs), expected, 1e-5)


def test_reset_truncate_and_copy(tmp_path):
    opweld.compile(RUNNING_SUM, state="auto").save(tmp_path / "sum.owa")
    module = opweld.load(tmp_path / "sum.owa")
    assert [list(module.inputs), list(module.outputs)] == [["x"], ["y"]]
    session = module.session()
    assert session(torch.tensor([1.0, 2.0, 4.0])) == 7
    twin = copy.copy(session)
    session.truncate(1)
    assert [session(np.float32([8])), twin(x=np.float32([16]))] == [9, 23]
    assert [session.length, twin.length] == [2, 4]
    session.reset()
    assert [session(np.float32([5])), module(np.float32([3])), module(np.float32([3]))] == [5, 3, 3]


def test_bad_calls():
    session = opweld.compile(RUNNING_SUM, state="auto").session()
    with pytest.raises(opweld.Error, match="detach"):
        session(torch.ones(2, requires_grad=True))
    with pytest.raises(opweld.Error, match="f32"):
        session(np.ones(2))
    with pytest.raises(opweld.Error, match="at most 0"):
        session.truncate(1)
    with pytest.raises(opweld.Error, match="no state"):
        opweld.compile(RUNNING_SUM).session()

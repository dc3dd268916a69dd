"""What the node tests of the `onnx` package leave out, against ONNX Runtime.

Each model is compiled once with symbolic sizes, saved, and called on several inputs.
"""

import numpy as np
import onnx
import onnxruntime
import opweld
import pytest
from onnx import numpy_helper

RANDOM = np.random.default_rng(0)


def f32(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def u8(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def i64(value):
    return np.array(value, np.int64)


def i32(value):
    return np.array(value, np.int32)


def model_of(text, **weights):
    opsets = '["" : 21, "com.microsoft" : 1, "ai.onnx.ml" : 3, "local" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> g {text}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


@pytest.fixture
def check(tmp_path):
    def check(text, *calls, tolerance=1e-4, **weights):
        model = model_of(text, **weights)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        opweld.compile(model).save(tmp_path / "model.owa")
        module = opweld.load(tmp_path / "model.owa")
        for inputs in calls:
            named = {port.name: x for port, x in zip(model.graph.input, inputs, strict=True)}
            found = module(**named)
            found = found if isinstance(found, tuple) else [found]
            for own, expected in zip(found, session.run(None, named), strict=True):
                np.testing.assert_allclose(own, expected, tolerance, tolerance, strict=True)

    return check


def test_sizes_from_inputs(check):
    check(
        """(float[n, m] x, int64[2] shape, int64[1] k, int64[1] start, float end)
            => (float[?, ?] a, float[?, ?] b, int64[?, ?] c, float[?, ?] d, float[?] e) {
            a = Reshape(x, shape)
            b, c = TopK(x, k)
            d = Slice(x, start, k)
            e = Range(first, end, step)
        }""",
        [f32(4, 6), i64([-1, 8]), i64([3]), i64([-3]), np.array(2.2, np.float32)],
        [f32(3, 2), i64([0, 2]), i64([1]), i64([2]), np.array(-1, np.float32)],
        first=np.array(0.5, np.float32),
        step=np.array(0.25, np.float32),
    )


def test_a_loop_builds_a_sequence_with_a_branch_inside(check):
    check(
        """(float[n, 3] x, int64 trips) => (float[?, 3] y, float[?, 3] sums) {
            empty = SequenceEmpty<dtype=1>()
            list, sums = Loop(trips, yes, empty) <body =
                body(int64 i, bool on, seq(float[?, 3]) old)
                => (bool still, seq(float[?, 3]) new, float[3] sum) {
                still = Identity(on)
                is_first = Equal(i, zero)
                part = If(is_first) <
                    then_branch = first() => (float[?, 3] a) { a = Tanh(x) },
                    else_branch = later() => (float[?, 3] b) { b = Concat<axis=0>(x, x) }>
                new = SequenceInsert(old, part)
                sum = ReduceSum<keepdims=0>(part, axes)
            }>
            y = ConcatFromSequence<axis=0>(list)
        }""",
        [f32(2, 3), i64(3)],
        [f32(5, 3), i64(1)],
        yes=np.array(True),
        zero=i64(0),
        axes=i64([0]),
    )


def test_an_input_of_the_branch_that_is_not_taken_may_be_a_dummy(check):
    check(
        """(float[b, n] x, float[b, n] past, bool[1] cached) => (float[b, n] y) {
            y = If(cached) <
                then_branch = later() => (float[b, n] a) { a = Add(x, past) },
                else_branch = first() => (float[b, n] c) { c = Neg(x) }>
        }""",
        [f32(2, 3), f32(1, 0), np.array([False])],
        [f32(2, 3), f32(2, 3), np.array([True])],
    )


def test_local_functions_take_attributes(check):
    check(
        """(float[n] x) => (float[n] y) {
            h = local.Leak<slope=0.3>(x)
            y = local.Leak<slope=2.0>(h)
        }
        <domain: "local", opset_import: ["" : 21]>
        Leak<slope>(x) => (y) { y = LeakyRelu<alpha: float=@slope>(x) }""",
        [f32(9)],
    )


@pytest.mark.parametrize("scale", [3, 7, 300, 0.3, 1.7])
@pytest.mark.parametrize(
    "mode",
    [
        'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"',
        'mode="nearest"',
        'mode="linear"',
    ],
)
def test_resizing(check, mode, scale):
    check(
        f'(float[1, 2, n] x) => (float[1, 2, ?] y) {{ y = Resize<{mode}>(x, "", scales) }}',
        [f32(1, 2, 10)],
        [f32(1, 2, 41)],
        scales=np.array([1, 1, scale], np.float32),
    )


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_stop_at_each_length(check, op, gates):
    check(
        f"""(float[t, n, 5] x, int32[n] lens) => (float[t, 2, n, 6] y, float[2, n, 6] h) {{
            y, h = {op}<hidden_size=6, direction="bidirectional">(x, w, r, b, lens)
        }}""",
        [f32(7, 3, 5), i32([7, 2, 4])],
        [f32(1, 1, 5), i32([1])],
        w=f32(2, 6 * gates, 5) / 2,
        r=f32(2, 6 * gates, 6) / 2,
        b=f32(2, 12 * gates),
    )


def test_boxes_are_suppressed(check):
    check(
        """(float[1, n, 4] boxes, float[1, 3, n] scores) => (int64[?, 3] y) {
            y = NonMaxSuppression(boxes, scores, most, overlap, least)
        }""",
        *([f32(1, n, 4), f32(1, 3, n)] for n in (200, 1)),
        most=i64([20]),
        overlap=np.array([0.3], np.float32),
        least=np.array([0.2], np.float32),
    )


@pytest.mark.parametrize("more", ["", ", local_window_size=3", ", softcap=2.0", ", scale=0.1"])
def test_grouped_query_attention(check, more):
    def call(batch, past, new):
        cache = [f32(batch, 2, past, 16) for _ in range(2)]
        return [f32(batch, new, 128), *cache, i32([past + new - 1] * batch), i32(past + new)]

    check(
        f"""(float[b, s, 128] qkv, float[b, 2, p, 16] k, float[b, 2, p, 16] v, int32[b] lens,
            int32 total) => (float[b, s, 64] y, float[b, 2, ?, 16] k2, float[b, 2, ?, 16] v2) {{
            y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2,
                do_rotary=1{more}>(qkv, "", "", k, v, lens, total, cos, sin)
        }}""",
        call(2, 0, 5),
        call(3, 9, 1),
        call(1, 4, 3),
        cos=f32(32, 8),
        sin=f32(32, 8),
    )


def test_multi_head_attention_with_a_mask_and_norms(check):
    check(
        """(float[b, s, 32] x, float[b, t, 32] m, int32[b, t] mask) => (float[b, s, 32] y) {
            a = com.microsoft.MultiHeadAttention<num_heads=4>(x, m, m, bias, mask)
            g = com.microsoft.FastGelu(a, w)
            h = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(g, x, w, w, w)
            y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(h, x, w)
        }""",
        [f32(2, 3, 32), f32(2, 4, 32), i32([[1, 1, 0, 1], [1, 0, 0, 0]])],
        bias=f32(96),
        w=f32(32),
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("depth", [96, 70])
def test_products_with_block_quantised_weights(check, bits, depth):
    check(
        f"""(float[n, {depth}] x) => (float[n, 5] y, float[n, 5] z) {{
            y = com.microsoft.MatMulNBits<K={depth}, N=5, bits={bits}, block_size=32>(x, w, s)
            z = com.microsoft.MatMulNBits<K={depth}, N=5, bits={bits}, block_size=32>(x, w, s, o)
        }}""",
        [f32(1, depth)],
        [f32(40, depth)],
        w=u8(5, 3, 4 * bits),
        s=f32(5, 3) / 2**bits,
        o=u8(5, -(-3 * bits // 8)),
    )


def test_quantised_operators(check):
    check(
        """(uint8[n, 8] x) => (uint8[n, 3] y, uint8[n, 8] z) {
            y = com.microsoft.QGemm(x, s, o, w, s, o, bias, large, o)
            z = com.microsoft.QLinearAdd(x, s, o, x, large, o, large, o)
        }""",
        [u8(6, 8)],
        tolerance=0,
        s=np.array(0.031, np.float32),
        large=np.array(0.47, np.float32),
        o=np.array(120, np.uint8),
        w=u8(8, 3),
        bias=i32([1000, -2000, 7]),
    )


def test_a_linear_classifier_with_its_preparation(check):
    check(
        """(float[n, 2] x) => (int64[n] label, float[n, 3] scores) {
            s = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 3.0]>(x)
            u = ai.onnx.ml.Normalizer<norm="L2">(s)
            label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints=[4, 5, 9],
                coefficients=[1.0, 0.0, 0.0, 1.0, -1.0, -0.5], intercepts=[0.0, 1.0, -0.5],
                post_transform="SOFTMAX">(u)
        }""",
        [f32(20, 2) * 4],
    )


def test_random_numbers_are_fresh_at_each_call_and_follow_their_seed():
    model = model_of("(float[n] x) => (float[n] y) { y = RandomNormalLike<seed=3.0>(x) }")
    module = opweld.compile(model)
    first, second = module(f32(100_000)), module(f32(100_000))
    assert abs(first.mean()) < 0.02 and abs(first.std() - 1) < 0.02
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02
    assert (opweld.compile(model)(f32(100_000)) == first).all()

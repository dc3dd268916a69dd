"""`opweld.compile`, `load` and calls, on NumPy's arrays."""

import doctest
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx.parser
import opweld
import pytest

AFFINE = "graph f(x: f32[..., n], w: f32[n, m]) -> (y, z) { y = matmul(x, w) z = neg(x) }"
DTYPES = {
    "bool": np.bool_,
    "u8": np.uint8,
    "u64": np.ulonglong,
    "i16": np.int16,
    "i64": np.longlong,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f64": np.float64,
}


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def affine():
    return opweld.compile(AFFINE)


def check(module, x, w):
    y, z = module(x, w)
    np.testing.assert_allclose(y, np.asarray(x, np.float64) @ w, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(z, -x)


def test_the_example_in_the_docstring():
    assert doctest.testmod(opweld) == (0, 3)


def test_inputs_go_by_position_or_name(affine):
    x, w = random(2, 3, 4), random(4, 5)
    for y, _ in (affine(x, w), affine(x, w=w), affine(w=w, x=x)):
        np.testing.assert_allclose(y, x @ w, rtol=1e-5, atol=1e-6)
    assert affine.inputs == {"x": "f32[..., n]", "w": "f32[n, m]"}
    assert list(affine.outputs) == ["y", "z"]


def test_strided_unaligned_and_empty_inputs(affine):
    x, w = random(6, 8), random(8, 8)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for view in (x[::2], x[::-1, ::-1], np.asfortranarray(x), np.broadcast_to(x[0], (3, 8))):
        check(affine, view, w.T)
    check(affine, unaligned, w)
    check(affine, x[:0], w)


def test_any_dlpack_tensor_is_taken(affine):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, w = random(3, 4), random(4, 4)
    np.testing.assert_array_equal(affine(Foreign(x), Foreign(w.T))[0], affine(x, w.T)[0])


@pytest.mark.parametrize("name", DTYPES)
def test_dtypes_go_in_and_out(name):
    text = f"graph f(x: {name}[n]) -> (y, z) {{ y = cast(x, to=f32) z = concat(x, x, axis=0) }}"
    x = np.array([0, 1, 3]).astype(DTYPES[name])
    y, z = opweld.compile(text)(x)
    assert (y.tolist(), z.dtype, z.tobytes()) == (x.astype("f").tolist(), x.dtype, x.tobytes() * 2)


def test_an_output_can_be_written_over_an_input():
    module = opweld.compile(
        "graph f(cache: f32[n, 4], i: i64[1], row: f32[4]) -> (new, total) {"
        "  new = scatter(cache, i, row)  total = reduce_sum(new) }"
    )
    cache = np.zeros((3, 4), np.float32)
    for i in range(3):
        new, total = module.run_into({"new": cache}, cache, [i], np.full(4, i + 1, np.float32))
    assert new is cache and cache[:, 0].tolist() == [1, 2, 3] and total == 24

    frozen = np.broadcast_to(cache, cache.shape)
    for bad, words in (
        (cache[:2], r"f32\[2, 4\]"),
        (cache[::-1], "strided"),
        (frozen, "read-only"),
    ):
        with pytest.raises(opweld.Error, match=f"output `new`: expected .* {words}"):
            module.run_into({"new": bad}, cache, [0], cache[0])


def test_options_are_those_of_the_command():
    x, w = random(3, 4), random(4, 5)
    for options in ({"backend": "interp"}, {"backend": "cranelift"}, {"no_fuse": True}):
        check(opweld.compile(AFFINE, precision="FP32", threads=1, **options), x, w)
    fixed = opweld.compile(AFFINE, weights={"w": w}, dim={"n": 4})
    assert fixed.inputs == {"x": "f32[..., 4]"}
    np.testing.assert_allclose(fixed(x)[0], x @ w, rtol=1e-5, atol=1e-6)


def test_precision_policies():
    x, w = random(3, 4), random(4, 5)
    expected = np.matmul(*(a.astype(ml_dtypes.bfloat16).astype("d") for a in (x, w)))
    for backend in (None, "interp"):
        y, _ = opweld.compile(AFFINE, precision="bf32", backend=backend)(x, w)
        np.testing.assert_allclose(y, expected, rtol=1e-6, atol=1e-6)
    check(opweld.compile(AFFINE, precision="auto", tolerance=1e-6, inputs={"x": x, "w": w}), x, w)


def test_saving_loading_and_pickling_compile_nothing(affine, tmp_path):
    before = opweld.stats()["compiles"]
    affine.save(tmp_path / "f.owa")
    for module in (opweld.load(str(tmp_path / "f.owa")), pickle.loads(pickle.dumps(affine))):
        check(module, random(3, 4), random(4, 5))
    assert opweld.stats()["compiles"] == before
    opweld.compile(AFFINE, target=["cpu:aarch64", "cpu:x86-64-v3"]).save(tmp_path / "both.owa")
    assert opweld.stats()["compiles"] == before + 1


def test_an_onnx_model_is_specialised_on_values_that_decide_axes(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        "f (int64[1] axes, float[n] x) => (float[a, b] y) { y = Unsqueeze(x, axes) }"
    )
    onnx.save(model, tmp_path / "f.onnx")
    for source in (model, tmp_path / "f.onnx"):
        module, x, before = opweld.compile(source), random(6), opweld.stats()["compiles"]
        for axis in (0, 1, 0):
            np.testing.assert_array_equal(module(np.array([axis]), x=x), np.expand_dims(x, axis))
        assert opweld.stats()["compiles"] == before + 2
    with pytest.raises(opweld.Error, match="`axes` decides an axis"):
        module.save(tmp_path / "f.owa")
    assert list(opweld.compile(model, inputs={"axes": np.array([0])}).inputs) == ["x"]


def onnx_model(text, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def test_an_input_overrides_its_initializer_only_by_name(tmp_path):
    text = "f (float[2] w, float[2] x) => (float[2] y) { y = Sub(x, w) }"
    x, w, other = np.float32([[10, 20], [1, 2], [3, 5]])
    model = onnx_model(text, w=w)
    module = opweld.compile(model)
    before = opweld.stats()["compiles"]
    assert list(module.inputs) == ["x"]
    assert module(x, w=other).tolist() == [7, 15]
    assert module(w=x, x=x).tolist() == [0, 0]
    assert module(x).tolist() == module(x=x).tolist() == [9, 18]
    assert opweld.stats()["compiles"] == before + 1
    assert pickle.loads(pickle.dumps(module))(x, w=other).tolist() == [7, 15]
    with pytest.raises(opweld.Error, match=r"inputs \[x\], and by name any of \[w\]"):
        module(x, other)

    assert opweld.compile(model, weights={"w": other})(x).tolist() == [7, 15]
    kept = opweld.compile(model, inputs={"w": other})
    assert list(kept.inputs) == ["x", "w"]
    assert [kept(x, x).tolist(), kept(x).tolist()] == [[0, 0], [9, 18]]

    kept.save(tmp_path / "kept.owa")
    assert opweld.load(tmp_path / "kept.owa")(x, w=other).tolist() == [7, 15]
    module.save(tmp_path / "folded.owa")
    with pytest.raises(opweld.Error, match=r"no input `w`.* override an ONNX initializer"):
        opweld.load(tmp_path / "folded.owa")(x, w=other)


def test_an_override_that_decides_a_shape_is_compiled_for_each_value():
    text = "f (float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"
    module = opweld.compile(onnx_model(text, shape=np.array([2, 3])))
    assert module(random(6)).shape == (2, 3)
    for shape in ((3, 2), (1, 6)):
        assert module(random(6), shape=np.array(shape)).shape == shape


def test_a_module_depends_on_no_file_or_array(tmp_path):
    def table(value):
        text = "f (int64[1] i) => (float[1, 512] y) { y = Gather(t, i) }"
        return onnx_model(text, t=np.full((512, 512), value, np.float32))

    onnx.save(table(1), tmp_path / "whole.onnx")
    onnx.save(table(1), tmp_path / "split.onnx", save_as_external_data=True, location="t.bin")
    opweld.compile(table(1)).save(tmp_path / "one.owa")
    opweld.compile(table(2)).save(tmp_path / "two.owa")
    modules = [opweld.compile(tmp_path / name) for name in ("whole.onnx", "split.onnx")]
    modules.append(opweld.load(tmp_path / "one.owa"))
    shutil.copyfile(tmp_path / "two.owa", tmp_path / "one.owa")
    (tmp_path / "whole.onnx").write_bytes(b"")
    (tmp_path / "t.bin").write_bytes(b"")
    for module in modules:
        assert module(np.array([500])).min() == 1
    assert opweld.load(tmp_path / "two.owa", mmap=True)(np.array([500])).min() == 2


def test_a_module_that_compiles_at_its_call_depends_on_no_file_or_array(tmp_path):
    text = "f (int64[2] s, float[512] x) => (float[a, b] y) { z = Add(x, w) y = Reshape(z, s) }"
    x = np.ones(512, np.float32)
    onnx.save(onnx_model(text, w=x), tmp_path / "f.onnx", save_as_external_data=True)
    opweld.compile(AFFINE, save_plan=tmp_path / "plan.json")
    module = opweld.compile(tmp_path / "f.onnx", weights={"x": x}, plan=tmp_path / "plan.json")
    x[:] = 7
    for file in tmp_path.iterdir():
        file.unlink()
    for copy in (module, pickle.loads(pickle.dumps(module))):
        np.testing.assert_array_equal(copy(np.array([2, 256])), np.full((2, 256), 2))


def test_errors_name_the_cause(affine, tmp_path):
    x, w = random(3, 4), random(4, 5)
    for call, words in [
        (lambda: affine(x), "expected the inputs [x, w], but found 1"),
        (lambda: affine(x, x=x), "`x` is given twice"),
        (lambda: affine(x, w, v=w), "there is no input `v`"),
        (lambda: affine(x, x), "input `w`: expected f32[n, m] with n = 4"),
        (lambda: affine(x.astype("d"), w), "but found f64[3, 4]"),
        (lambda: affine(x.astype(">f4"), w), "input `x`: expected a dtype that opweld has"),
        (lambda: affine(None, w), "but found object"),
        (lambda: opweld.compile("graph f(x: f32[]) -> (y) { y = exq(x) }"), "did you mean `exp`"),
        (lambda: opweld.compile(AFFINE, precision="fp3"), "invalid value 'fp3'"),
        (lambda: opweld.compile(AFFINE, dim={"k": 1}), "there is no size `k`"),
        (lambda: opweld.compile(tmp_path / "absent.ow"), "absent.ow"),
        (lambda: opweld.load(__file__), "not an opweld artifact"),
    ]:
        with pytest.raises(opweld.Error) as caught:
            call()
        assert words in str(caught.value)


def test_other_threads_run_during_a_call(affine):
    """With a switch interval this long, only releasing the GIL lets the waiting thread go on."""
    x, gate, ran = random(1000, 1000), threading.Event(), []
    waiter = threading.Thread(target=lambda: ran.append(gate.wait()))
    affine(x, x)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        waiter.start()
        gate.set()
        assert any(affine(x, x) and ran for _ in range(100))
    finally:
        sys.setswitchinterval(interval)
        waiter.join()


def test_threads_and_forked_children_share_a_module(affine):
    sizes = (200, 7, 300, 64)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: check(affine, random(rows, 200), random(200, 200)), sizes))
    args = (affine, random(200, 200), random(200, 200))
    child = multiprocessing.get_context("fork").Process(target=check, args=args)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_the_package_has_the_command(tmp_path):
    (tmp_path / "f.ow").write_text(AFFINE)
    for arguments, status in ((["check", "f.ow"], 0), (["check", "g.ow"], 1), (["chuck"], 2)):
        result = subprocess.run([sys.executable, "-m", "opweld", *arguments], cwd=tmp_path)
        assert result.returncode == status

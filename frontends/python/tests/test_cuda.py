"""Calls on GPU memory through DLPack, in a child process whose driver is the PTX emulator."""

import ctypes
import weakref

import numpy as np
import opweld
import pytest

import stand_in
from stand_in import CUDA


class OnGpu:
    """A copy of an array in GPU memory. It lends NumPy's DLPack capsule, with the place changed."""

    def __init__(self, driver, array):
        self.driver, self.array, self.address = driver, array, ctypes.c_uint64()
        self.size = ctypes.c_size_t(array.nbytes)
        assert driver.cuMemAlloc_v2(ctypes.byref(self.address), self.size) == 0
        assert driver.cuMemcpyHtoDAsync_v2(self.address, array.ctypes, self.size, None) == 0

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, **_):
        capsule, pointer = self.array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        data_and_device = (ctypes.c_uint64 * 2).from_address(pointer(capsule, b"dltensor"))
        data_and_device[:] = self.address.value, CUDA
        return capsule

    def download(self):
        array = np.empty_like(self.array)
        assert self.driver.cuMemcpyDtoHAsync_v2(array.ctypes, self.address, self.size, None) == 0
        return array


def on_the_emulator():
    driver = stand_in.driver()
    text = "graph f(x: f32[m, n], w: f32[n]) -> (y) { y = mul(x, w) }"
    module = opweld.compile(text, target=["cpu", "cuda:sm_80"])
    x, w = np.arange(15, dtype="f").reshape(3, 5), np.arange(5, dtype="f")
    gpu_x, gpu_w, gpu_y = (OnGpu(driver, array) for array in (x, w, np.zeros_like(x)))

    module.run_into({"y": gpu_y}, gpu_x, gpu_w)
    np.testing.assert_array_equal(gpu_y.download(), x * w)
    np.testing.assert_array_equal(module(x, w), x * w)
    for call, words in [
        (lambda: module.run_into({"y": gpu_y}, gpu_x, w), "`w` is on cpu"),
        (lambda: module.run_into({"y": gpu_y}, x, w), "but found one on cuda:0"),
        (lambda: module(gpu_x, gpu_w), "give run_into every output"),
        (lambda: opweld.compile(text).run_into({"y": gpu_y}, gpu_x, gpu_w), "cuda"),
    ]:
        with pytest.raises(opweld.Error, match=words):
            call()
    module.run_into({"y": gpu_x}, gpu_x, gpu_w)
    np.testing.assert_array_equal(gpu_x.download(), x * w)

    # The capsule keeps NumPy's array alive, which shows when the tensor is given back.
    lent = OnGpu(driver, x.copy())
    array = weakref.ref(lent.array)
    module.run_into({"y": gpu_y}, lent, gpu_w)
    del lent
    module.run_into({"y": gpu_y}, gpu_x, gpu_w)
    assert array() is not None, "it was given back before the GPU had finished"
    opweld.synchronize()
    assert array() is None

    text = "graph f(w: f32[n], i: i64[n]) -> (y) { y = gather(w, i, axis=0) }"
    look_up = opweld.compile(text, target="cuda:sm_80")
    look_up.run_into({"y": OnGpu(driver, w)}, gpu_w, OnGpu(driver, np.arange(1, 6)))
    with pytest.raises(opweld.Error, match="the index 5 is out of range"):
        opweld.synchronize()


def test_tensors_on_a_gpu_are_used_where_they_lie():
    stand_in.run(__file__)


if __name__ == "__main__":
    on_the_emulator()

"""The emulator on PTX that other compilers made, against NumPy.

opweld's emitter and the emulator could agree and both be wrong. These compilers' output is known to
be right on hardware, so here only the emulator can be.
"""

import ctypes
import json
import os
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

from tensor_map import TensorMap

CAPABILITIES = [80, 89, 90, 100, 120]
MOST_DYNAMIC_SHARED = 8


def pytest_addoption(parser):
    parser.addoption("--driver", required=True, help="the path of libopweld_stand_in.so")


class Driver:
    def __init__(self, path):
        model = {"memory": 1 << 30, "ptx_version": 99, "patience": 1 << 24}
        models = [model | {"capability": capability} for capability in CAPABILITIES]
        os.environ["OPWELD_STAND_IN_GPUS"] = json.dumps(models)
        self.library = ctypes.CDLL(path)
        self.call("cuInit", 0)

    def call(self, name, *arguments):
        if code := getattr(self.library, name)(*arguments):
            text = c_char_p()
            self.library.cuGetErrorString(code, byref(text))
            pytest.fail(text.value.decode(), pytrace=False)

    def make(self, name, *arguments):
        result = c_void_p()
        self.call(name, byref(result), *arguments)
        return result

    def run(self, capability, ptx, name, output, inputs, grid, threads, shared=0):
        """Fills `output`, the kernel's first argument. Of the rest, scalars go by value."""
        device = CAPABILITIES.index(capability)
        array = output.array if isinstance(output, TensorMap) else output
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", device))
        try:
            module = self.make("cuModuleLoadData", ptx.encode())
            kernel = self.make("cuModuleGetFunction", module, name.encode())
            self.call("cuFuncSetAttribute", kernel, MOST_DYNAMIC_SHARED, shared)
            result = self.make("cuMemAlloc_v2", c_size_t(array.nbytes))
            first = result if output is array else output.encode(self, result)
            values = [first, *map(self.argument, inputs)]
            pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
            shape = [*(*grid, 1, 1)[:3], threads, 1, 1]
            self.call("cuLaunchKernel", kernel, *shape, shared, None, pointers, None)
            self.call("cuMemcpyDtoH_v2", array.ctypes, result, c_size_t(array.nbytes))
        finally:
            self.call("cuDevicePrimaryCtxRelease_v2", device)
        return array

    def argument(self, value):
        if isinstance(value, TensorMap):
            return value.encode(self, self.argument(value.array))
        if not isinstance(value, np.ndarray):
            return c_uint64(value)
        address = self.make("cuMemAlloc_v2", c_size_t(value.nbytes))
        self.call("cuMemcpyHtoD_v2", address, value.tobytes(), c_size_t(value.nbytes))
        return address


@pytest.fixture(scope="session")
def driver(pytestconfig):
    return Driver(pytestconfig.getoption("driver"))


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield

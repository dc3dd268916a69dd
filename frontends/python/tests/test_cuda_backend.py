"""The PyTorch back end on CUDA graphs, in a child process whose driver is the PTX emulator.

PyTorch's own CUDA runtime cannot run there. So graphs are traced on fake CUDA tensors, and called
on CPU tensors that stand for memory on the emulated GPU, and say so through DLPack.
"""

import ctypes
import json
from ctypes import POINTER, PYFUNCTYPE, byref, c_int, c_size_t, c_uint64, c_void_p, py_object
from functools import partial
from unittest import mock

import torch
from opweld.torch.decompositions import decompositions
from opweld.torch.ops.attention import drop_unread_operands
from opweld.torch.runner import Settings
from opweld.torch.translate import translate
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import stand_in
from stand_in import CUDA

aten, functional, empty = torch.ops.aten, torch.nn.functional, torch.empty
Export = PYFUNCTYPE(c_int, py_object, POINTER(c_void_p))
Stream = PYFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))
EXCHANGE = b"dlpack_exchange_api"
# Of the modes of capture.
GLOBAL, RELAXED = 0, 2


class OnGpu(torch.Tensor):
    """Its storage has a twin on the GPU, so views of it are views of that."""

    def data_ptr(self):
        twin, _ = Gpu.twins[self.untyped_storage().data_ptr()]
        return twin + self.storage_offset() * self.element_size()


class Gpu:
    twins = {}  # noqa: RUF012

    def __init__(self):
        Gpu.driver = driver = stand_in.driver()
        driver.opweld_stand_in_obey.restype = ctypes.c_char_p
        self.stream = c_void_p()
        assert driver.cuStreamCreate(byref(self.stream), 1) == 0
        self.lend_through_dlpack()

    def lend_through_dlpack(self):
        """Gives `OnGpu` PyTorch's table of DLPack functions, with the place and stream changed."""
        pointer, capsule = ctypes.pythonapi.PyCapsule_GetPointer, ctypes.pythonapi.PyCapsule_New
        pointer.restype, pointer.argtypes = c_void_p, [py_object, ctypes.c_char_p]
        capsule.restype, capsule.argtypes = py_object, [c_void_p, ctypes.c_char_p, c_void_p]
        own = (c_void_p * 7).from_address(pointer(torch.Tensor.__dlpack_c_exchange_api__, EXCHANGE))

        def export(tensor, out):
            status = Export(own[3])(tensor, out)
            data_device_and_offset = (c_uint64 * 6).from_address(out[0] + 32)
            data_device_and_offset[:2] = tensor.data_ptr(), CUDA
            data_device_and_offset[5] = 0
            return status

        def stream(_kind, _ordinal, out):
            out[0] = self.stream.value
            return 0

        self.functions = Export(export), Stream(stream)
        export_at, stream_at = (ctypes.cast(function, c_void_p) for function in self.functions)
        self.table = (c_void_p * 7)(own[0], None, own[2], export_at, own[4], None, stream_at)
        OnGpu.__dlpack_c_exchange_api__ = capsule(self.table, EXCHANGE, None)
        OnGpu.__dlpack_device__ = lambda _: (CUDA, 0)

    def empty(self, *shape, device=None, **options):
        tensor = empty(*shape, **options)
        if str(device) != "cuda:0":
            return tensor
        twin, storage = c_uint64(), tensor.untyped_storage()
        # As PyTorch's allocator does during a capture.
        mode = c_int(RELAXED)
        self.driver.cuThreadExchangeStreamCaptureMode(byref(mode))
        assert self.driver.cuMemAlloc_v2(byref(twin), c_size_t(max(storage.nbytes(), 1))) == 0
        self.driver.cuThreadExchangeStreamCaptureMode(byref(mode))
        self.twins[storage.data_ptr()] = twin.value, storage
        return tensor.as_subclass(OnGpu)

    def upload(self, tensor):
        copy = self.empty(tensor.shape, dtype=tensor.dtype, device="cuda:0")
        to, start = c_uint64(copy.data_ptr()), c_void_p(tensor.data_ptr())
        assert self.driver.cuMemcpyHtoD_v2(to, start, c_size_t(tensor.nbytes)) == 0
        return copy

    def download(self, tensor):
        twin, storage = self.twins[tensor.untyped_storage().data_ptr()]
        to, size = c_void_p(storage.data_ptr()), c_size_t(storage.nbytes())
        assert self.driver.cuMemcpyDtoH_v2(to, c_uint64(twin), size) == 0
        return tensor.as_subclass(torch.Tensor)

    def captured(self, call):
        """Makes the call by replaying a CUDA graph, into which even the first one can go."""
        graph, executable = c_void_p(), c_void_p()
        assert self.driver.cuStreamBeginCapture_v2(self.stream, GLOBAL) == 0
        results = call()
        assert self.driver.cuStreamEndCapture(self.stream, byref(graph)) == 0
        assert self.driver.cuGraphInstantiateWithFlags(byref(executable), graph, c_uint64(0)) == 0
        assert self.driver.cuGraphLaunch(executable, self.stream) == 0
        return results

    def check(self, function, *inputs, reference=None, **tolerances):
        """Compares results and inputs with eager's on the CPU. It gives the opcodes that ran."""
        with FakeTensorMode():
            fakes = [empty(x.shape, dtype=x.dtype, device="cuda:0") for x in inputs]
            graph = make_fx(torch.func.functionalize(function), decompositions())(*fakes)
        drop_unread_operands(graph.graph)
        compiled = translate(graph, Settings(fallback=False), {})
        copies = [self.upload(x) for x in inputs]
        with mock.patch("torch.empty", self.empty):
            found = self.captured(lambda: compiled(*copies))
        expected = (reference or function)(*inputs)
        found = [self.download(x) for x in (*found, *copies)]
        torch.testing.assert_close(found, [*expected, *inputs], **tolerances)

        log = json.loads(self.driver.opweld_stand_in_obey(b'{"TakeLog": 0}'))
        assert set(log["streams"]) == {self.stream.value}
        return " ".join(opcode for launch in log["launches"] for opcode in launch["opcodes"])


def block(x, w, gain):
    return (functional.gelu(functional.linear(functional.layer_norm(x, (24,), gain), w)),)


def append(cache, new):
    cache[:, 2:3] = new.cos()
    return (cache.sum(1),)


def flash(dy, q, k, v):
    y, *saved, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    backward = aten._scaled_dot_product_flash_attention_backward
    return y, *backward(dy, q, k, v, y, *saved, 0.0, True, seed, offset)


def efficient(dy, q, k, v):
    y, *saved = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, True)
    backward = aten._scaled_dot_product_efficient_attention_backward
    return y, *backward(dy, q, k, v, None, y, *saved, 0.0, [True] * 3 + [False], True)[:3]


def cudnn(_, q, k, v):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, True)[:1]


def embedding(dy, table, tokens):
    gradient = aten.embedding_dense_backward(dy, tokens, len(table), -1, False)
    return functional.embedding(tokens, table), gradient


def attention(dy, q, k, v, *, lower_right=False):
    wide = [x.float().requires_grad_() for x in (q, k, v)]
    queries, keys = q.shape[-2], k.shape[-2]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if lower_right else 0)
    y = functional.scaled_dot_product_attention(*wide, mask)
    return [x.to(dy.dtype) for x in (y.detach(), *torch.autograd.grad(y, wide, dy.float()))]


def on_the_emulator():
    gpu = Gpu()
    torch.manual_seed(0)
    operands = torch.randn(2, 9, 24), torch.randn(40, 24) / 5, torch.randn(24)
    assert "mma" not in gpu.check(block, *operands)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert "tf32" in gpu.check(block, *operands, rtol=5e-3, atol=5e-3)
    torch.backends.cuda.matmul.fp32_precision = "ieee"

    gpu.check(append, torch.randn(3, 5, 8), torch.randn(3, 1, 8))
    halves = {"rtol": 3e-2, "atol": 1e-2}
    heads = [torch.randn(1, 2, 20, 16, dtype=torch.bfloat16) for _ in range(4)]
    assert "mma" in gpu.check(cudnn, *heads, reference=lambda *x: attention(*x)[:1], **halves)
    for kernel in (flash, efficient):
        gpu.check(kernel, *heads, reference=attention, **halves)
    few = [x[:, :, :7].contiguous() for x in heads]
    gpu.check(efficient, *few[:2], *heads[2:], reference=attention, **halves)
    for tensors in ([*few[:2], *heads[2:]], [*heads[:2], *few[2:]]):
        gpu.check(flash, *tensors, reference=partial(attention, lower_right=True), **halves)
    gpu.check(embedding, torch.randn(50, 8), torch.randn(9, 8), torch.randint(9, (50,)))


def test_cuda_graphs_run_on_the_current_stream():
    stand_in.run(__file__)


if __name__ == "__main__":
    with (
        mock.patch("torch.version.cuda", "13.0"),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
    ):
        on_the_emulator()

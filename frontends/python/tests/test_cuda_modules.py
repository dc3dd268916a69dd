"""The fused modules and quantised products on the emulated GPU of `test_cuda_backend.py`."""

from unittest import mock

import torch
from opweld.torch import QuantizedLayerNorm, QuantizedRMSNorm, RMSNormLinear, formulas

import stand_in
import test_modules
from test_cuda_backend import Gpu


def with_modules_on(gpu):
    """The modules then compile for the GPU, and each of their calls is captured in a CUDA graph."""

    class Program(formulas._Program):
        def __init__(self, name, formula, _, args):
            super().__init__(name, formula, torch.device("cuda:0"), args)

        def run(self, args):
            copies = [gpu.upload(x.contiguous()) if torch.is_tensor(x) else x for x in args]
            run = super().run
            with mock.patch("torch.empty", gpu.empty):
                return [gpu.download(y) for y in gpu.captured(lambda: run(copies))]

    return mock.patch.object(formulas, "_Program", Program)


def products(x, weights, ends, codes):
    return torch._grouped_mm(x, weights.mT, ends), torch._int_mm(codes, codes.T)


def on_the_emulator():
    gpu = Gpu()
    torch.manual_seed(0)
    x, weights = torch.randn(20, 16).bfloat16(), torch.randn(3, 8, 16).bfloat16()
    codes = torch.randint(-128, 128, (24, 16), dtype=torch.int8)
    gpu.check(products, x, weights, torch.tensor([3, 3, 20], dtype=torch.int32), codes)

    with with_modules_on(gpu):
        test_modules.test_a_norm_gives_codes_and_scales(QuantizedRMSNorm, "mxfp8")
        test_modules.test_a_norm_gives_codes_and_scales(QuantizedLayerNorm, "fp8")
        test_modules.test_a_norm_and_a_linear_layer_under_a_policy(RMSNormLinear, "bf32")
        test_modules.test_a_mixture_of_experts()


def test_they_run_on_a_gpu():
    stand_in.run(__file__)


if __name__ == "__main__":
    with (
        mock.patch("torch.version.cuda", "13.0"),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
    ):
        on_the_emulator()

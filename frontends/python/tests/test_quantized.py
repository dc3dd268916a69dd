"""Quantised weights under the back end: torchao's, and ATen's own products of codes."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from compiling import compiled, fresh  # noqa: F401

aten = torch.ops.aten
FP8 = torch.float8_e4m3fn


def config(name):
    ao = pytest.importorskip("torchao.quantization")
    int4 = pytest.importorskip("torchao.prototype.quantization.int4")
    asymmetric = ao.MappingType.ASYMMETRIC
    return {
        "int8": ao.Int8WeightOnlyConfig,
        "int8 activations": ao.Int8DynamicActivationInt8WeightConfig,
        "int4 packed": lambda: int4.PrototypeInt4WeightOnlyConfig(group_size=32),
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)),
        "int8 with zeros": lambda: ao.IntxWeightOnlyConfig(
            torch.int8, ao.PerGroup(16), mapping_type=asymmetric
        ),
        "int4 with zeros": lambda: ao.IntxWeightOnlyConfig(
            torch.int4, ao.PerGroup(32), mapping_type=asymmetric
        ),
        "float8": ao.Float8WeightOnlyConfig,
    }[name]()


def assert_decodes_as_it_multiplies(folder):
    """No launch before a product has expanded its weights."""
    launches = json.loads((folder / "graph_0.explain.json").read_text())["launches"]
    products = [launch["computes"] for launch in launches if launch["kind"] == "contraction"]
    assert products
    assert all({"cast", "dequantize"} & set(computes) for computes in products)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("int8", torch.float32),
        ("int8 activations", torch.float32),
        ("int4 packed", torch.float32),
        ("int4", torch.bfloat16),
        ("int8 with zeros", torch.float32),
        ("int4 with zeros", torch.float32),
        ("float8", torch.float32),
        ("float8", torch.bfloat16),
    ],
)
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_torchaos_weights(name, dtype, freeze, tmp_path):
    how = config(name)
    layers = nn.ModuleList(nn.Linear(256, 80, dtype=dtype) for _ in range(2))
    pytest.importorskip("torchao.quantization").quantize_(layers, how)
    inputs = [torch.randn(rows, 256, dtype=dtype) for rows in (1, 7)]

    def for_both(one, several):
        return layers[0](one), layers[1](several)

    assert_close(compiled(for_both, freeze=freeze, dump=tmp_path)(*inputs), for_both(*inputs))
    assert_decodes_as_it_multiplies(tmp_path)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_products_of_codes(rows, freeze):
    def parameter(tensor):
        return nn.Parameter(tensor, requires_grad=False)

    codes = parameter(torch.randint(-128, 128, (19, 48), dtype=torch.int8))
    floats = parameter(torch.randn(19, 48).to(FP8))
    scales = parameter(torch.rand(19) / 100)

    def products(x, x_bytes, x_floats, x_scale):
        return (
            torch._int_mm(x_bytes, codes.T),
            torch._int_mm(x_bytes[:, :19], codes),
            aten._weight_int8pack_mm(x, codes, scales),
            torch._scaled_mm(x_floats, floats.T, x_scale, scales[0], out_dtype=FP8).float(),
        )

    def scaled_by_row(x_floats, x_scales):
        operands = x_floats, floats.T, x_scales, scales[None]
        return torch._scaled_mm(*operands, bias=scales, out_dtype=torch.float32)

    x, x_scales = torch.randn(rows, 48), torch.rand(rows, 1)
    inputs = x, (x * 40).to(torch.int8), x.to(FP8), x_scales[0]
    assert_close(compiled(products, freeze=freeze)(*inputs), products(*inputs))
    # PyTorch 2.11 has this form only on a GPU.
    expected = x.to(FP8).float() @ floats.float().T * x_scales * scales + scales
    assert_close(compiled(scaled_by_row, freeze=freeze)(x.to(FP8), x_scales), expected)


def test_one_row_times_large_weights_is_one_pass(tmp_path):
    def products(x, codes, scales):
        weights = (codes.view(1027, 8, 128) * scales).view(codes.shape)
        return x @ weights.T, torch._int_mm(x.to(torch.int8), codes.T)

    codes = torch.randint(-128, 128, (1027, 1024), dtype=torch.int8)
    inputs = torch.randn(1, 1024), codes, torch.rand(1027, 8, 1) / 1000
    assert_close(compiled(products, dump=tmp_path)(*inputs), products(*inputs))
    launches = json.loads((tmp_path / "graph_0.explain.json").read_text())["launches"]
    assert [launch["kind"] for launch in launches].count("row") <= 2


def test_packed_int4_of_any_size():
    ours = compiled(lambda *args: aten._weight_int4pack_mm_for_cpu(*args), dynamic=True)
    for rows, channels, depth in ((3, 16, 64), (2, 176, 512)):
        codes = torch.randint(16, (channels, depth), dtype=torch.int32)
        packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        inputs = torch.randn(rows, depth), packed, 32, torch.randn(depth // 32, channels, 2) / 100
        assert_close(ours(*inputs), aten._weight_int4pack_mm_for_cpu(*inputs))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64])
def test_shifts(dtype):
    def shifted(x, counts):
        return x << counts, x >> counts, x >> 4, x << 3

    x = torch.arange(-128, 128).to(dtype)[:, None]
    counts = torch.tensor([0, 1, 6, 7, 8, 62, 63, 64, -1]).to(dtype)
    assert_close(compiled(shifted)(x, counts), shifted(x, counts))


@torch.no_grad()
def test_weights_are_decoded_by_the_products_of_a_mixture(tmp_path):
    def product(x, codes, scales, ends):
        y = torch._grouped_mm(x, (codes.bfloat16() * scales).mT, ends)
        # The graph is cut where the sizes of the groups are read, and this comes after the cut.
        return y @ (codes[0].bfloat16() * scales[0])

    codes = torch.randint(-128, 128, (3, 64, 96), dtype=torch.int8)
    x, scales = torch.randn(20, 96).bfloat16(), torch.rand(3, 64, 1).bfloat16()
    inputs = x, codes, scales, torch.tensor([9, 9, 20], dtype=torch.int32)
    assert_close(compiled(product, dump=tmp_path)(*inputs), product(*inputs))
    launches = json.loads((tmp_path / "graph_0.explain.json").read_text())["launches"]
    products = [launch["computes"] for launch in launches if launch["kind"] == "contraction"]
    assert ["mul" in computes for computes in products] == [True, True]

"""CUDA's intrinsics and mathematical library, as NVIDIA's compiler lowers them."""

import math
from fractions import Fraction
from importlib.metadata import files

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import nvrtc

from samples import COUNT, assert_same, operands, rounded, spread, unsigned

INCLUDE = next(f for f in files("nvidia-cuda-runtime") if f.name == "cuda_fp8.h").locate().parent
C_TYPES = {"u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned", "i4": "int"}
C_TYPES |= {"i8": "long long", "f4": "float", "f8": "double"}
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
LANE = np.arange(COUNT) % 32


def checked(status, *results):
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    return results[0] if results else None


def evaluate(driver, expression, dtype, inputs, header=None, capability=80, wanted=""):
    """`expression` of `a`, `b` and `c`, for each entry of the inputs."""
    named = list(zip("abc", inputs, strict=False))
    parameters = "".join(f", {C_TYPES[x.dtype.str[1:]]} *{name}s" for name, x in named)
    source = f"""
        {f"#include <{header}>" if header else ""}
        extern "C" __global__ void kernel({C_TYPES[dtype]} *out{parameters}) {{
            int at = blockIdx.x * blockDim.x + threadIdx.x;
            {"".join(f"auto {name} = {name}s[at];" for name, _ in named)}
            out[at] = {expression};
        }}"""
    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    architecture = f"compute_{capability}{'a' if capability >= 100 else ''}"
    options = [f"-arch={architecture}".encode(), f"-I{INCLUDE}".encode()]
    checked(*nvrtc.nvrtcCompileProgram(program, len(options), options))
    text = bytearray(checked(*nvrtc.nvrtcGetPTXSize(program)))
    checked(*nvrtc.nvrtcGetPTX(program, text))
    ptx = text.decode()
    assert wanted in ptx
    return driver.run(
        capability, ptx, "kernel", np.empty(COUNT, dtype), inputs, [COUNT // 128], 128
    )


def finite(random, count):
    columns = operands(random, [np.float32] * count)
    return [np.where(np.isfinite(x) & (x != 0), x, np.float32(3)) for x in columns]


@pytest.mark.parametrize(
    ("mode", "to_integer"), [("rz", math.trunc), ("rd", math.floor), ("ru", math.ceil)]
)
@pytest.mark.parametrize(
    ("call", "exact"),
    [
        ("__fmul_{}(a, b)", lambda a, b, c: a * b),
        ("__fdiv_{}(a, b)", lambda a, b, c: a / b),
        ("__fadd_{}(a, b)", lambda a, b, c: a + b),
        ("__fmaf_{}(a, b, c)", lambda a, b, c: a * b + c),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_directed_rounding(driver, random, mode, to_integer, call, exact):
    inputs = finite(random, 3)
    values = [exact(*(Fraction(float(x)) for x in row)) for row in zip(*inputs, strict=True)]
    zero = -0.0 if mode == "rd" else 0.0
    expected = [rounded(value, np.float32, to_integer) if value else zero for value in values]
    assert_same(evaluate(driver, call.format(mode), "f4", inputs), expected, inputs)


@pytest.mark.parametrize(
    ("mode", "to_integer"), [("rz", math.trunc), ("rd", math.floor), ("ru", math.ceil)]
)
@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("double", "f8")])
def test_directed_conversion(driver, random, mode, to_integer, name, dtype):
    (values,) = operands(random, [np.int64])
    expected = [rounded(Fraction(int(value)), dtype, to_integer) for value in values]
    assert_same(evaluate(driver, f"__ll2{name}_{mode}(a)", dtype, [values]), expected, [values])


def test_conversion_to_integers_saturates(driver, random):
    (values,) = operands(random, [np.float32])
    expected = np.nan_to_num(np.floor(values.astype(float))).clip(-(2**31), 2**31 - 1)
    assert_same(evaluate(driver, "__float2int_rd(a)", "i4", [values]), expected, [values])


# The bounds are those of CUDA's programming guide. Those functions use tables, local memory and
# approximate instructions, so they fail unless many instructions are right together.
@pytest.mark.parametrize(
    ("function", "dtype", "exact", "ulps"),
    [
        ("expf", "f4", np.exp, 2),
        ("logf", "f4", np.log, 1),
        ("sinf", "f4", np.sin, 2),
        ("tanhf", "f4", np.tanh, 2),
        ("rsqrtf", "f4", lambda x: 1 / np.sqrt(x), 2),
        ("exp", "f8", np.exp, 1),
        ("log", "f8", np.log, 1),
    ],
)
def test_library(driver, random, function, dtype, exact, ulps):
    (values,) = operands(random, [np.dtype(dtype)])
    found = evaluate(driver, f"{function}(a)", dtype, [values])
    np.testing.assert_array_max_ulp(found, exact(values.astype(np.longdouble)).astype(dtype), ulps)


@pytest.mark.parametrize(
    ("name", "dtype", "capability"), [("E4M3", E4M3, 89), ("E5M2", E5M2, 89), ("E2M1", E2M1, 120)]
)
def test_narrow_floats(driver, random, name, dtype, capability):
    info = ml_dtypes.finfo(dtype)
    family, form = f"fp{info.bits}", f"{name.lower()}x2"
    options = {"header": f"cuda_{family}.h", "capability": capability, "wanted": form}
    every = np.arange(1 << info.bits, dtype=np.uint8).view(dtype).astype(np.float32)
    ties = (every[1:] + every[:-1]) / 2
    a, b = (np.concatenate([ties, x])[:COUNT] for x in operands(random, [np.float32] * 2))
    b = np.flip(b)
    if dtype is E2M1:
        a, b = np.nan_to_num(a), np.nan_to_num(b)
    arguments = (
        f"__NV_{name}, cudaRoundNearest" if dtype is E2M1 else f"__NV_SATFINITE, __NV_{name}"
    )
    call = f"__nv_cvt_float2_to_{family}x2(make_float2(a, b), {arguments})"
    pairs = evaluate(driver, call, "u2", [a, b], **options)
    for values, codes in [(a, pairs % len(every)), (b, pairs // len(every))]:
        assert_same(
            every[codes], values.clip(-float(info.max), float(info.max)).astype(dtype), [values]
        )

    call = f"__nv_cvt_{family}x2_to_halfraw2(a, __NV_{name}).y"
    # The header widens E5M2 with a shift.
    halves = evaluate(
        driver, call, "u2", [pairs], **options | {"wanted": "" if dtype is E5M2 else form}
    )
    assert_same(halves.view(np.float16), every[pairs // len(every)], [pairs])


@pytest.mark.parametrize("rounding", ["cudaRoundZero", "cudaRoundPosInf"])
@pytest.mark.parametrize("saturation", ["__NV_SATFINITE", "__NV_NOSAT"])
def test_scales_match_the_headers_own_arithmetic(driver, random, rounding, saturation):
    inputs = operands(random, [np.float32] * 2)
    call = f"__nv_cvt_float2_to_e8m0x2(make_float2(a, b), {saturation}, {rounding})"
    found = evaluate(driver, call, "u2", inputs, "cuda_fp8.h", 120, wanted="ue8m0x2")
    assert_same(found, evaluate(driver, call, "u2", inputs, "cuda_fp8.h", 80), inputs)


def test_tf32_rounds_ties_away(driver, random):
    values = np.nan_to_num(spread(random, np.float32))
    unsigned(values)[::2] &= 0xFFFFF000
    call = '[=] { unsigned r; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(r) : "f"(a)); return r; }()'
    assert_same(
        evaluate(driver, call, "u4", [values]), (unsigned(values) + 0x1000) & 0xFFFFE000, [values]
    )


def lane(values, source):
    return values[np.arange(COUNT) - LANE + source]


def each_warp(combine, values):
    return combine.reduce(values.reshape(-1, 32), axis=1).repeat(32)


def permute(a, b, c):
    both = b.astype(np.uint64) << 32 | a
    return sum((both >> 8 * (c >> 4 * byte & 7) & 255) << 8 * byte for byte in range(4))


@pytest.mark.parametrize(
    ("expression", "exact"),
    [
        ("__shfl_sync(~0u, a, b % 32)", lambda a, b, c: lane(a, b % 32)),
        ("__shfl_sync(~0u, a, 11, 8)", lambda a, b, c: lane(a, LANE // 8 * 8 + 3)),
        ("__shfl_up_sync(~0u, a, 3, 16)", lambda a, b, c: lane(a, LANE - 3 * (LANE % 16 >= 3))),
        ("__shfl_down_sync(~0u, a, 3, 8)", lambda a, b, c: lane(a, LANE + 3 * (LANE % 8 < 5))),
        ("__shfl_xor_sync(~0u, a, 5)", lambda a, b, c: lane(a, LANE ^ 5)),
        ("__ballot_sync(~0u, a < b)", lambda a, b, c: each_warp(np.add, (a < b) << LANE)),
        ("__any_sync(~0u, a % 64 == 0)", lambda a, b, c: each_warp(np.logical_or, a % 64 == 0)),
        ("__all_sync(~0u, a % 64)", lambda a, b, c: each_warp(np.logical_and, a % 64)),
        ("__reduce_add_sync(~0u, a)", lambda a, b, c: each_warp(np.add, a)),
        ("__reduce_min_sync(~0u, int(a))", lambda a, b, c: each_warp(np.minimum, a.view("i4"))),
        ("__byte_perm(a, b, c)", permute),
        ("__umulhi(a, b)", lambda a, b, c: a.astype(np.uint64) * b >> 32),
        (
            "__funnelshift_rc(a, b, c)",
            lambda a, b, c: (b.astype(np.uint64) << 32 | a) >> c.clip(0, 32),
        ),
        ("__ffs(a)", lambda a, b, c: [(x & -x).bit_length() for x in a.tolist()]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_warps_and_bits(driver, random, expression, exact):
    inputs = operands(random, [np.uint32] * 3)
    assert_same(evaluate(driver, expression, "u4", inputs), exact(*inputs), inputs)

"""Tensor-core kernels from Triton, which chooses the layouts, the swizzles and the pipeline."""

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl

import triton_launch
from triton_launch import halves

TILE = tl.constexpr(64)


@triton.jit
def matmul(out, a, b, m, n, k, transposed: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        across, down = start + tl.arange(0, TILE)[None, :], start + tl.arange(0, TILE)[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), 0.0)
        offsets = columns * k + down if transposed else down * n + columns
        total = tl.dot(left, tl.load(b + offsets, (down < k) & (columns < n), 0.0), total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def byte_matmul(out, a, b):
    tile = tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    tl.store(out + tile, tl.dot(tl.load(a + tile), tl.load(b + tile)).to(tl.float32))


@triton.jit
def scaled_matmul(out, a, a_scales, b, b_scales, k, left: tl.constexpr, right: tl.constexpr):
    lines, blocks = tl.arange(0, TILE), tl.arange(0, TILE // 32)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        scales = lines[:, None] * (k // 32) + start // 32 + blocks[None, :]
        x = tl.load(a + lines[:, None] * k + start + lines[None, :])
        y = tl.load(b + lines[None, :] * k + start + lines[:, None])
        x_scales, y_scales = tl.load(a_scales + scales), tl.load(b_scales + scales)
        total = tl.dot_scaled(x, x_scales, left, y, y_scales, right, total)
    tl.store(out + lines[:, None] * TILE + lines[None, :], total)


@triton.jit
def attention(out, q, k, v, length):
    lines = tl.arange(0, TILE)
    tile = lines[:, None] * TILE + lines[None, :]
    queries = tl.load(q + tile)
    peak, mass = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, length * TILE, TILE * TILE):
        scores = tl.dot(queries, tl.trans(tl.load(k + start + tile))) / 8
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.float16), tl.load(v + start + tile), total * decay[:, None])
    tl.store(out + tile, total / mass[:, None])


def run(driver, capability, function, shape, *rest):
    return triton_launch.run(driver, capability, function, np.empty(shape, np.float32), *rest)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("capability", "left", "right", "product"),
    [
        (80, "fp32", "fp32", "m16n8k8.row.col.f32.tf32.tf32"),
        (80, "fp16", "fp16", "m16n8k16.row.col.f32.f16.f16"),
        (80, "bf16", "bf16", "m16n8k16.row.col.f32.bf16.bf16"),
        (89, "fp8e4nv", "fp8e4nv", "m16n8k32.row.col.f32.e4m3.e4m3"),
        (89, "fp8e5", "fp8e4nv", "m16n8k32.row.col.f32.e5m2.e4m3"),
        (89, "fp8e4nv", "fp8e5", "m16n8k32.row.col.f32.e4m3.e5m2"),
    ],
)
def test_matmul(driver, random, capability, left, right, product, transposed):
    m, n, k = 80, 112, 336
    a, b = halves(random, (m, k), left), halves(random, (k, n), right)
    inputs = [a, b.T if transposed else b, m, n, k]
    wanted = [product, "cp.async.cg", "ldmatrix"]
    found = run(
        driver, capability, matmul, (m, n), inputs, {"transposed": transposed}, [2, 2], wanted
    )
    np.testing.assert_array_equal(found, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(("left", "right"), [("fp8e4nv", "fp8e4nv"), ("fp8e5", "fp8e4nv")])
def test_block_scaled_matmul(driver, random, left, right):
    k, lines = 320, TILE.value
    a, b = halves(random, (lines, k), left), halves(random, (lines, k), right)
    a_scales, b_scales = random.integers(125, 129, (2, lines, k // 32), np.uint8)
    formats = {"fp8e4nv": "e4m3", "fp8e5": "e5m2"}
    constants = {"left": formats[left], "right": formats[right]}
    inputs = [a, a_scales, b, b_scales, k]
    found = run(driver, 120, scaled_matmul, (lines, lines), inputs, constants, [1], ["block_scale"])

    def value(elements, scales):
        return elements.astype(float) * scales.view(ml_dtypes.float8_e8m0fnu).astype(float).repeat(
            32, 1
        )

    np.testing.assert_array_equal(found, value(a, a_scales) @ value(b, b_scales).T)


@pytest.mark.parametrize("capability", [80, 120])
def test_attention(driver, random, capability):
    length, width = 320, TILE.value
    q, k, v = (
        random.normal(size=(rows, width)).astype(np.float16) for rows in (width, length, length)
    )
    wanted = ["mma.sync", ".trans", "shfl.sync.bfly", "ex2.approx"]
    found = run(driver, capability, attention, q.shape, [q, k, v, length], {}, [1], wanted)
    weights = np.exp(q.astype(float) @ k.astype(float).T / 8)
    weights /= weights.sum(1, keepdims=True)
    # The kernel rounds each weight to f16, by at most 2^-11 of itself.
    assert (abs(found - weights @ v) <= 2**-11 * weights @ abs(v)).all()


def test_a_product_of_bytes(driver):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, TILE.value, TILE.value), np.int8)
    found = run(driver, 80, byte_matmul, a.shape, [a, b], {}, [1], ["s32.s8.s8.s32"])
    np.testing.assert_array_equal(found, np.int32(a) @ np.int32(b))

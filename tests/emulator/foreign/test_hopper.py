"""Triton's kernels for sm_90a: warpgroup products, tensor copies, their barriers, and clusters."""

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from triton_launch import TYPES, Descriptor, halves, run

M, N, K = 144, 272, 336
HEIGHT, WIDTH = tl.constexpr(M), tl.constexpr(N)
LOAD = "cp.async.bulk.tensor.2d.shared::c"
STORE = "cp.async.bulk.tensor.2d.global"


@triton.jit
def by_pointers(out, a, b, m, n, k, tile: tl.constexpr, flipped: tl.constexpr):
    rows = tl.program_id(0) * tile[0] + tl.arange(0, tile[0])[:, None]
    columns = tl.program_id(1) * tile[1] + tl.arange(0, tile[1])[None, :]
    sums: tl.constexpr = tl.int32 if a.dtype.element_ty.is_int() else tl.float32
    total = tl.zeros((tile[0], tile[1]), sums)
    for start in range(0, k, tile[2]):
        across = start + tl.arange(0, tile[2])[None, :]
        down = start + tl.arange(0, tile[2])[:, None]
        in_a = across * m + rows if flipped[0] else rows * k + across
        in_b = columns * k + down if flipped[1] else down * n + columns
        left = tl.load(a + in_a, (rows < m) & (across < k), 0.0)
        right = tl.load(b + in_b, (down < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total, out_dtype=sums)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def by_descriptors(out, a, b, k, tile: tl.constexpr, flipped: tl.constexpr, split: tl.constexpr):
    row = tl.program_id(0) * tile[0]
    column = tl.program_id(1) * tile[1]
    sums: tl.constexpr = tl.int32 if a.dtype.is_int() else tl.float32
    total = tl.zeros((tile[0], tile[1]), sums)
    for start in tl.range(0, k, tile[2], warp_specialize=split):
        left = a.load([start, row]).T if flipped[0] else a.load([row, start])
        right = b.load([column, start]).T if flipped[1] else b.load([start, column])
        total = tl.dot(left, right, total, out_dtype=sums)
    if split:
        # Both consumers have the whole tile, and two tensor stores to one place would be a race.
        rows = row + tl.arange(0, tile[0])[:, None]
        columns = column + tl.arange(0, tile[1])[None, :]
        tl.store(out + rows * WIDTH + columns, total, (rows < HEIGHT) & (columns < WIDTH))
    else:
        out.store([row, column], total.to(out.dtype))


@triton.jit
def attention(out, q, k, v, length, by_descriptor: tl.constexpr):
    lines = tl.arange(0, 64)
    tile = lines[:, None] * 64 + lines[None, :]
    queries = q.load([0, 0]) if by_descriptor else tl.load(q + tile)
    peak = tl.full((64,), -1e30, tl.float32)
    mass = tl.zeros((64,), tl.float32)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, length, 64):
        keys = k.load([start, 0]) if by_descriptor else tl.load(k + start * 64 + tile)
        scores = tl.dot(queries, keys.T) / 8
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        decay = tl.exp(peak - higher)
        peak = higher
        mass = mass * decay + tl.sum(weights, 1)
        values = v.load([start, 0]) if by_descriptor else tl.load(v + start * 64 + tile)
        total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
    tl.store(out + tile, total / mass[:, None])


@triton.jit
def shift(out, source, by: tl.constexpr):
    out.store(by[1], source.load(by[0]))


@gluon.jit
def produce(a, b, lefts, rights, full, empty, steps):
    stages: gl.constexpr = lefts.shape[0]
    for step in range(steps):
        stage = step % stages
        mbarrier.wait(empty.index(stage), step // stages & 1 ^ 1)
        mbarrier.expect(full.index(stage), a.nbytes_per_cta + b.nbytes_per_cta)
        start = step * a.block_shape[1]
        row = gl.program_id(0) * a.block_shape[0]
        column = gl.program_id(1) * b.block_shape[1]
        tma.async_load(a, [row, start], full.index(stage), lefts.index(stage))
        tma.async_load(b, [start, column], full.index(stage), rights.index(stage))


@gluon.jit
def consume(out, lefts, rights, full, empty, steps, layout: gl.constexpr):
    stages: gl.constexpr = lefts.shape[0]
    total = gl.zeros(out.block_shape, gl.float32, layout)
    for step in range(steps):
        stage = step % stages
        mbarrier.wait(full.index(stage), step // stages & 1)
        total = hopper.warpgroup_mma(lefts.index(stage), rights.index(stage), total, is_async=True)
        total = hopper.warpgroup_mma_wait(1, deps=[total])
        mbarrier.arrive(empty.index((step + stages - 1) % stages), pred=step > 0)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    staged = gl.allocate_shared_memory(gl.float32, out.block_shape, out.layout, total)
    hopper.fence_async_shared()
    row = gl.program_id(0) * out.block_shape[0]
    tma.async_store(out, [row, gl.program_id(1) * out.block_shape[1]], staged)
    tma.store_wait(0)


@gluon.jit
def specialised(out, a, b, k, layout: gl.constexpr):
    """One warp loads three stages ahead of a warpgroup, which keeps a product in flight."""
    lefts = gl.allocate_shared_memory(a.dtype, [3, a.block_shape[0], a.block_shape[1]], a.layout)
    rights = gl.allocate_shared_memory(b.dtype, [3, b.block_shape[0], b.block_shape[1]], b.layout)
    full = mbarrier.allocate_mbarrier(3)
    empty = mbarrier.allocate_mbarrier(3)
    for stage in gl.static_range(3):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    steps = gl.cdiv(k, a.block_shape[1])
    gl.warp_specialize(
        [
            (consume, (out, lefts, rights, full, empty, steps, layout)),
            (produce, (a, b, lefts, rights, full, empty, steps)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )


@gluon.jit
def multicast(out, a, b, k, layout: gl.constexpr):
    """Each block of a cluster has its own rows, and one of them loads the columns for both."""
    left = gl.allocate_shared_memory(a.dtype, a.block_shape, a.layout)
    right = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    empty = mbarrier.allocate_mbarrier(two_ctas=True)
    mbarrier.init(empty, count=1)
    row = gl.program_id(0) * a.block_shape[0]
    column = gl.program_id(1) * b.block_shape[1]
    total = gl.zeros(out.block_shape, gl.float32, layout)
    for step in range(gl.cdiv(k, a.block_shape[1])):
        start = step * a.block_shape[1]
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [row, start], full, left)
        tma.async_load(b, [start, column], full, right, multicast=True)
        mbarrier.wait(full, step & 1, deps=[left, right])
        total = hopper.warpgroup_mma(left, right, total)
        mbarrier.arrive(empty)
        mbarrier.wait(empty, step & 1)
    mbarrier.invalidate(full)
    staged = gl.allocate_shared_memory(gl.float32, out.block_shape, out.layout, total)
    hopper.fence_async_shared()
    tma.async_store(out, [row, column], staged)
    tma.store_wait(0)


@gluon.jit
def fetch(source, into: gl.constexpr, order: gl.constexpr):
    """Starts to copy a matrix of 64 by 64, whose contiguous axis is the first in `order`."""
    sizes: gl.constexpr = [1, 8] if order[0] else [8, 1]
    lanes: gl.constexpr = [4, 8] if order[0] else [8, 4]
    layout: gl.constexpr = gl.BlockedLayout(sizes, lanes, [4, 1] if order[0] else [1, 4], order)
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    tile = gl.allocate_shared_memory(gl.float16, [64, 64], into)
    async_copy.async_load(tile, source + (rows * 64 + columns if order[0] else rows + columns * 64))
    return tile


@gluon.jit
def unswizzled(out, a, b, stored: gl.constexpr, order: gl.constexpr, layout: gl.constexpr):
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=128)
    left = fetch(a, stored, order)
    right = fetch(b, stored, order)
    async_copy.mbarrier_arrive(full, increment_count=False)
    mbarrier.wait(full, 0)
    hopper.fence_async_shared()
    total = hopper.warpgroup_mma(left, right, gl.zeros((64, 64), gl.float32, layout))
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    gl.store(out + rows * 64 + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :], total)


def operands(random, left, right):
    def matrix(shape, name):
        if name not in ["i8", "u8"]:
            return halves(random, shape, name)
        return random.integers(0, 256, shape).astype(TYPES[name])

    return matrix((M, K), left), matrix((K, N), right)


def stored(matrices, flipped):
    return [
        np.ascontiguousarray(x.T if flip else x) for x, flip in zip(matrices, flipped, strict=True)
    ]


def grid(tile):
    return [-(-M // tile[0]), -(-N // tile[1])]


def assert_product(found, a, b):
    np.testing.assert_array_equal(found, a.astype(float) @ b.astype(float))


# A tile's side along memory sets the swizzle: 32, 64 or 128 bytes, and then several bands of 128.
PRODUCTS = [
    ("fp16", "fp16", (64, 64, 64), (False, False), "m64n64k16.f32.f16.f16"),
    ("fp16", "fp16", (64, 256, 32), (True, False), "m64n256k16.f32.f16.f16"),
    ("fp16", "fp16", (64, 16, 16), (False, False), "m64n16k16.f32.f16.f16"),
    ("bf16", "bf16", (128, 32, 32), (False, False), "m64n32k16.f32.bf16.bf16"),
    ("bf16", "bf16", (64, 64, 128), (True, True), "m64n64k16.f32.bf16.bf16"),
    ("fp32", "fp32", (64, 32, 32), (False, True), "m64n32k8.f32.tf32.tf32"),
    ("fp8e4nv", "fp8e5", (64, 32, 64), (False, True), "m64n32k32.f32.e4m3.e5m2"),
    ("fp8e5", "fp8e4nv", (64, 32, 32), (False, True), "m64n32k32.f32.e5m2.e4m3"),
    ("i8", "i8", (64, 32, 128), (False, True), "m64n32k32.s32.s8.s8"),
]
# These types cannot be transposed by a descriptor, so Triton does it in registers.
TRANSPOSED = [("fp32", "fp32", (64, 32, 16), (True, False), "m64n32k8.f32.tf32.tf32")]
CASE = ("left", "right", "tile", "flipped", "product")


@pytest.mark.parametrize(CASE, PRODUCTS + TRANSPOSED)
def test_matmul_by_pointers(driver, random, left, right, tile, flipped, product):
    a, b = operands(random, left, right)
    output = np.empty((M, N), np.float32)
    inputs = [*stored([a, b], flipped), M, N, K]
    constants = {"tile": tile, "flipped": flipped}
    wanted = [product, "cp.async.c"]
    assert_product(
        run(driver, 90, by_pointers, output, inputs, constants, grid(tile), wanted), a, b
    )


def through_descriptors(
    driver, a, b, tile, flipped, wanted, dtype=np.float32, split=False, **options
):
    m, n, k = tile
    output = np.empty((M, N), dtype)
    if not split:
        output = Descriptor(output, [m, n])
        wanted = [*wanted, STORE]
    blocks = [[k, m] if flipped[0] else [m, k], [n, k] if flipped[1] else [k, n]]
    inputs = [*map(Descriptor, stored([a, b], flipped), blocks), K]
    constants = {"tile": tile, "flipped": flipped, "split": split}
    wanted = [*wanted, LOAD, "mbarrier.try_wait"]
    return run(driver, 90, by_descriptors, output, inputs, constants, grid(tile), wanted, **options)


@pytest.mark.parametrize(CASE, PRODUCTS + TRANSPOSED)
def test_matmul_by_descriptors(driver, random, left, right, tile, flipped, product):
    a, b = operands(random, left, right)
    assert_product(through_descriptors(driver, a, b, tile, flipped, [product]), a, b)


def test_the_low_bits_of_a_tf32_are_ignored(driver, random):
    a, b = operands(random, "fp32", "fp32")
    noisy = [(x.view(np.uint32) | 0x1FFF).view(np.float32) for x in (a, b)]
    assert_product(through_descriptors(driver, *noisy, (64, 32, 32), (False, True), ["tf32"]), a, b)


@pytest.mark.parametrize(
    ("tile", "options", "wanted"),
    [
        ((128, 128, 64), {"num_warps": 8}, ["wgmma"]),
        ((64, 64, 64), {"split": True}, ["wgmma", "setmaxnreg"]),
        ((128, 128, 64), {"num_ctas": 2}, ["wgmma", "barrier.cluster"]),
    ],
)
def test_matmul_by_several_warpgroups(driver, random, tile, options, wanted):
    a, b = operands(random, "fp16", "fp16")
    assert_product(through_descriptors(driver, a, b, tile, (False, True), wanted, **options), a, b)


@pytest.mark.parametrize(
    ("function", "swizzle", "blocks", "wanted"),
    [
        (specialised, 128, 1, ["setmaxnreg", "wgmma.wait_group.sync.aligned 1"]),
        (specialised, 32, 1, ["setmaxnreg"]),
        (multicast, 64, 2, ["multicast::cluster", "barrier.cluster", "arrive.shared::cluster"]),
    ],
)
def test_pipelines_in_gluon(driver, random, function, swizzle, blocks, wanted):
    a, b = operands(random, "fp16", "fp16")
    m, n, k = 64 * blocks, 64, 64
    by_rows = [[1, 0]] * (blocks - 1)
    whole = [[0, 0]] * (blocks - 1)

    def described(array, block, swizzle, split):
        layout = gl.NVMMASharedLayout(swizzle, 8 * array.itemsize, cga_layout=split)
        return Descriptor(array, block, layout)

    output = described(np.empty((M, N), np.float32), [m, n], 128, by_rows)
    inputs = [described(a, [m, k], swizzle, by_rows), described(b, [k, n], swizzle, whole), K]
    constants = {"layout": gl.NVMMADistributedLayout([3, 0], [4, 1], [16, n, 16], by_rows)}
    found = run(
        driver, 90, function, output, inputs, constants, grid((m, n)), wanted, num_ctas=blocks
    )
    assert_product(found, a, b)


@pytest.mark.parametrize("order", [(1, 0), (0, 1)])
def test_multiplicands_with_no_swizzle(driver, random, order):
    """Each 8 by 8 is contiguous. In each order one multiplicand is K-major, and one is not."""
    a, b = halves(random, (2, 64, 64), "fp16")
    bases = [(0, 1), (0, 2), (0, 4), (1, 0), (2, 0), (4, 0)]
    bases += [(0, 8), (0, 16), (0, 32), (8, 0), (16, 0), (32, 0)]
    constants = {
        "stored": gl.SharedLinearLayout([[*base[:: 1 if order[0] else -1]] for base in bases]),
        "order": order,
        "layout": gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]),
    }
    inputs = stored([a, b], [not order[0]] * 2)
    output = np.empty((64, 64), np.float32)
    wanted = ["wgmma.mma_async", "cp.async.mbarrier.arrive.noinc"]
    assert_product(run(driver, 90, unswizzled, output, inputs, constants, [1], wanted), a, b)


def test_halves_are_stored_as_matrices(driver, random):
    a, b = operands(random, "fp16", "fp16")
    found = through_descriptors(
        driver, a, b, (64, 128, 64), (False, True), ["stmatrix"], np.float16
    )
    np.testing.assert_array_equal(found, np.float16(a.astype(float) @ b.astype(float)))


@pytest.mark.parametrize("by_descriptor", [False, True])
def test_attention(driver, random, by_descriptor):
    length = 320
    q, k, v = (random.normal(size=(rows, 64)).astype(np.float16) for rows in (64, length, length))
    inputs = [Descriptor(x, [64, 64]) if by_descriptor else x for x in (q, k, v)]
    output = np.empty(q.shape, np.float32)
    wanted = ["wgmma.mma_async", "}, {%r", LOAD if by_descriptor else "cp.async.cg"]
    constants = {"by_descriptor": by_descriptor}
    found = run(driver, 90, attention, output, [*inputs, length], constants, [1], wanted)
    weights = np.exp(q.astype(float) @ k.astype(float).T / 8)
    weights /= weights.sum(1, keepdims=True)
    # The kernel rounds each weight to f16, by at most 2^-11 of itself.
    assert (abs(found - weights @ v) <= 2**-11 * weights @ abs(v)).all()


@pytest.mark.parametrize("block", [[64], [2, 8, 32], [2, 4, 2, 8, 16]])
def test_a_box_that_overhangs_its_tensor(driver, random, block):
    """The box is read from before the tensor's start, and stored past the end of a smaller one."""
    rank = len(block)
    source = random.normal(size=block).astype(np.float32)
    margins = [1] * (rank - 1) + [4]
    output = np.empty([*block[:-1], block[-1] - 4], np.float32)
    by = (tuple(-margin for margin in margins), (0,) * rank)
    descriptors = [Descriptor(output, block), [Descriptor(source, block)]]
    found = run(driver, 90, shift, *descriptors, {"by": by}, [1], [f"tensor.{rank}d"])
    padded = np.pad(source, [(margin, 0) for margin in margins])
    np.testing.assert_array_equal(found, padded[tuple(map(slice, output.shape))])

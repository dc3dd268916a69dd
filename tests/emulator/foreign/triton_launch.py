"""Compiles a Triton or Gluon kernel with no GPU, and launches it as Triton's runtime would."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import GluonASTSource

from tensor_map import TensorMap

TYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "u8": np.uint8,
    "i8": np.int8,
}
NAMES = {np.dtype(dtype): name for name, dtype in TYPES.items()}


@dataclass
class Descriptor:
    """A tensor descriptor that the host makes. Gluon must be told the layout of a block."""

    array: np.ndarray
    block: list[int]
    layout: object = None


def type_of(argument):
    if isinstance(argument, int):
        return "i32"
    if isinstance(argument, np.ndarray):
        return f"*{NAMES[argument.dtype]}"
    layout = f",{argument.layout!r}" if argument.layout else ""
    return f"tensordesc<{NAMES[argument.array.dtype]}{argument.block}{layout}>"


def lowered(arguments, metadata):
    """A descriptor becomes a tensor map of the compiler's choosing, a shape and strides."""
    choices = iter(metadata.tensordesc_meta or [])
    for argument in arguments:
        if not isinstance(argument, Descriptor):
            yield argument
            continue
        choice = next(choices)
        array = argument.array
        yield TensorMap(array, choice["block_size"], choice["swizzle"])
        yield from array.shape
        yield from (stride // array.itemsize for stride in array.strides)


def run(driver, capability, function, output, inputs, constants, grid, wanted, **options):
    """`wanted` are instructions that the case is there to test."""
    arguments = [output, *inputs]
    types = [*map(type_of, arguments)]
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, argument in enumerate(arguments)
        if not isinstance(argument, Descriptor)
    }
    source = GluonASTSource if function.is_gluon() else ASTSource
    kernel = triton.compile(
        source(function, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True} | options,
    )
    # Triton declares 16, but counts on the 1024 that a GPU gives a kernel with no static variables.
    ptx = kernel.asm["ptx"].replace(".align 16 .b8 global_smem", ".align 1024 .b8 global_smem")
    metadata = kernel.metadata
    assert [instruction for instruction in wanted if instruction not in ptx] == []
    scratch = [0, 0]
    output, *inputs = lowered(arguments + scratch, metadata)
    grid = [grid[0] * metadata.num_ctas, *grid[1:]]
    threads = 32 * metadata.num_warps
    return driver.run(capability, ptx, kernel.name, output, inputs, grid, threads, metadata.shared)


def halves(random, shape, name):
    """Every type holds these, and f32 holds their sums, so a right answer is an exact one."""
    return (random.integers(-8, 9, shape) / 2).astype(TYPES[name])

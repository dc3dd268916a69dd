"""The argument of a kernel that copies with the tensor memory accelerator."""

import ctypes
from ctypes import c_char, c_uint32, c_uint64
from dataclasses import dataclass

import numpy as np

SIZE = 128
# The CUtensorMapDataType of unsigned integers of each size. A copy minds only the size.
DATA_TYPES = {1: 0, 2: 1, 4: 2}


@dataclass
class TensorMap:
    array: np.ndarray
    # Outermost first, as NumPy has it.
    box: list[int]
    # A CUtensorMapSwizzle.
    swizzle: int

    def encode(self, driver, address):
        """The map of the array's copy at `address`."""
        room = (c_char * (2 * SIZE))()
        encoded = (c_char * SIZE).from_buffer(room, -ctypes.addressof(room) % SIZE)
        rank = self.array.ndim
        driver.call(
            "cuTensorMapEncodeTiled",
            encoded,
            DATA_TYPES[self.array.itemsize],
            rank,
            address,
            (c_uint64 * rank)(*self.array.shape[::-1]),
            (c_uint64 * rank)(*self.array.strides[-2::-1]),
            (c_uint32 * rank)(*self.box[::-1]),
            (c_uint32 * rank)(*[1] * rank),
            0,
            self.swizzle,
            0,
            0,
        )
        return encoded

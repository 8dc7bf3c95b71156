"""Read and checksum many blocks of a file in one call, which never takes the GIL."""

import numpy as np

from scfast_kernels.ffi.native import call
from scfast_kernels.jit import Array, compiled

_POSIX_FADV_WILLNEED = 3


@compiled
def read_blocks(
    functions: tuple[int, int, int],
    descriptor: int,
    file_offsets: Array,
    byte_counts: Array,
    addresses: Array,
    checksums: Array,
) -> bool:
    """Whether every block was read in full and matches its CRC-32.

    `functions` are the addresses of `posix_fadvise` (or 0), `pread` and a zlib-style `crc32`. The
    three tables have a row for each block and a column for each of its extents.
    """
    fadvise, pread, crc32 = functions
    block_count, extent_count = byte_counts.shape
    for block in range(block_count if fadvise else 0):  # a disk is faster with a deep queue
        for extent in range(extent_count):
            byte_count = byte_counts[block, extent]
            if byte_count:  # 0 would mean the rest of the file
                offset = file_offsets[block, extent]
                call(fadvise, (descriptor, offset, byte_count, _POSIX_FADV_WILLNEED))
    for block in range(block_count):
        checksum = np.uint32(0)
        for extent in range(extent_count):
            address = addresses[block, extent]
            byte_count = byte_counts[block, extent]
            offset = file_offsets[block, extent]
            if call(pread, (descriptor, address, byte_count, offset)) != byte_count:
                return False
            checksum = np.uint32(call(crc32, (checksum, address, byte_count)))
        if checksum != checksums[block]:
            return False
    return True

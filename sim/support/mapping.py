"""Maps a file and lets go of its descriptor, which `mmap` does only from Python 3.13 on."""

import ctypes
import mmap
import os
import sys
import weakref
from typing import IO

import numpy as np

from ssdcache.arrays import Array

# Without it Linux refuses a private map larger than memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def map_file(file: IO[bytes], *, shared: bool = False) -> Array:
    """Its bytes. They can be written, so that numba sees an ordinary array, but only if `shared`
    does that reach the file.
    """
    file.flush()
    size = os.fstat(file.fileno()).st_size
    if not size:
        return np.zeros(0, np.uint8)
    flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _NO_RESERVE
    address = _LIBC.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    # Not at exit, when another thread may still be reading it.
    weakref.finalize(memory, _LIBC.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)

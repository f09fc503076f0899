"""Temporary space: folders, and arrays that grow with a trace's length and so live in files."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from sim.support.files import removed_if_killed
from sim.support.mapping import map_file
from ssdcache.arrays import Array
from ssdcache.errors import InputError

# A sweep holds two such arrays for each of its runs.
_IN_MEMORY_BYTES = 2**16
_BRIEFLY_IN_MEMORY_BYTES = 2**21
_PIECE = 2**14


@contextmanager
def scratch_folder(parent: str | None, flag: str) -> Iterator[Path]:
    """A new folder, by default among the system's temporary ones. Nothing else is touched."""
    folder = Path(
        os.path.realpath(parent or tempfile.gettempdir()), f"ssdcache-{os.urandom(6).hex()}"
    )
    with removed_if_killed(folder):
        try:
            folder.mkdir(0o700)
        except OSError as error:
            raise InputError(f"{flag} {folder.parent}: {error.strerror}") from error
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class Spool:
    """An array that is built by appending."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.length = 0
        self._dtype = np.dtype(dtype)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115

    def append(self, values: Array) -> None:
        self._file.write(np.ascontiguousarray(values, self._dtype).data)
        self.length += len(values)

    def finish(self) -> Array:
        with self._file as file:
            if self.length * self._dtype.itemsize > _IN_MEMORY_BYTES:
                return map_file(file, shared=True).view(self._dtype)
            file.seek(0)
            return np.frombuffer(bytearray(file.read()), self._dtype)


def scratch_zeros(length: int, dtype: DTypeLike, brief: bool = False) -> Array:
    """A `brief` one is not kept for long, so it may be larger before it goes to a file."""
    size = length * np.dtype(dtype).itemsize
    if size <= (_BRIEFLY_IN_MEMORY_BYTES if brief else _IN_MEMORY_BYTES):
        return np.zeros(length, dtype)
    with tempfile.TemporaryFile() as file:
        # A sparse file would turn a full disk into a bus error, when a page is first touched.
        getattr(os, "posix_fallocate", lambda fd, _, size: os.ftruncate(fd, size))(
            file.fileno(), 0, size
        )
        return map_file(file, shared=True).view(dtype)


def pieces(start: int, stop: int, columns: int = 1) -> Iterator[slice]:
    """Cuts a range of steps, so that working on `columns` arrays at once takes little memory."""
    size = max(_PIECE // columns, 256)
    return (slice(at, min(at + size, stop)) for at in range(start, stop, size))


def quantiles(values: Iterable[Array], shares: Sequence[float]) -> list[float]:
    """Exact, of pieces that need not fit in memory together."""
    spool = Spool(np.float64)
    for piece in values:
        spool.append(piece)
    found: list[float] = np.quantile(spool.finish(), shares, overwrite_input=True).tolist()
    return found

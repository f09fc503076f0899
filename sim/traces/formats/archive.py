"""Memory-maps arrays where they lie: in a `.npy` file, or in a member of a zip file."""

import io
import math
import shutil
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from sim.support.mapping import map_file
from sim.traces.formats.files import ALWAYS_ALLOWED_BYTES, MAX_EXPANSION, is_compressed, open_bytes
from ssdcache.arrays import Array
from ssdcache.errors import InputError

_LOCAL_HEADER_BYTES = 30


class PickledError(InputError):
    """An array of Python objects, which only running a pickle could read."""


def open_seekable(path: Path) -> IO[bytes]:
    """The file itself or, if it is compressed, a temporary copy of its contents."""
    if not is_compressed(path):
        return path.open("rb")
    with open_bytes(path) as stream:
        return _copied(stream)


def map_contents(path: Path) -> Array:
    with open_seekable(path) as file:
        return map_file(file)


def zip_members(file: IO[bytes]) -> dict[str, Array]:
    """Each member's bytes, checked against its checksum."""
    whole = map_file(file)
    members = {}
    try:
        with zipfile.ZipFile(file) as archive:
            expanded = sum(member.file_size for member in archive.infolist())
            if expanded > max(MAX_EXPANSION * len(whole), ALWAYS_ALLOWED_BYTES):
                raise InputError(f"it expands more than {MAX_EXPANSION:,} times")
            for member in archive.infolist():
                with archive.open(member) as stream:
                    if member.compress_type == zipfile.ZIP_STORED:
                        members[member.filename] = _stored(whole, member)
                    else:
                        with _copied(stream) as copy:
                            members[member.filename] = map_file(copy)
    except (NotImplementedError, RuntimeError, UnicodeError, OverflowError) as error:
        raise zipfile.BadZipFile(error) from error
    return members


def parse_npy(raw: Array) -> Array:
    """The array in the bytes of a `.npy` file, in the dtype and order that its header gives."""
    header = io.BytesIO(raw[: 2**16].tobytes())
    try:
        first_version = np.lib.format.read_magic(header) == (1, 0)
        formats = np.lib.format
        read = formats.read_array_header_1_0 if first_version else formats.read_array_header_2_0
        shape, fortran_order, dtype = read(header)
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"it is not a .npy array ({error})") from error
    if dtype.hasobject:
        raise PickledError("it holds pickled objects; save ragged lists as indices and offsets")
    size = math.prod(shape) * dtype.itemsize
    body = raw[header.tell() :]
    if size != len(body) or min(shape, default=0) < 0 or not dtype.itemsize:
        raise InputError(f"an array of shape {shape} needs {size:,} bytes, but has {len(body):,}")
    return body.view(dtype).reshape(shape, order="F" if fortran_order else "C")


def _stored(whole: Array, member: zipfile.ZipInfo) -> Array:
    # The local header's extra field may be longer than the one in the central directory.
    lengths_at = member.header_offset + _LOCAL_HEADER_BYTES - 4
    start = lengths_at + 4 + sum(struct.unpack_from("<HH", whole.data, lengths_at))
    raw = whole[start : start + member.file_size]
    # PyTorch can be told to leave its checksums at zero.
    if len(raw) != member.file_size or member.CRC not in (0, zlib.crc32(raw.data)):
        raise zipfile.BadZipFile(f"{member.filename} fails its checksum")
    return raw


def _copied(stream: IO[bytes]) -> IO[bytes]:
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(stream, copy, 2**20)
    copy.seek(0)
    return copy

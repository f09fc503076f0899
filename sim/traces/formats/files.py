"""Finding a trace's files, and opening them whatever they are compressed with."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from ssdcache.errors import InputError

# Real traces compress up to a few hundred times; gzip itself cannot pass about 1,030.
MAX_EXPANSION = 2000
ALWAYS_ALLOWED_BYTES = 2**28
# What reading a damaged file raises, in all the libraries that read them.
_DAMAGE = (
    OSError,
    EOFError,
    UnicodeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)
_NOT_DATA = re.compile(r"[._]|readme|license", re.IGNORECASE)
# What Spark, NVTabular, Hugging Face and people leave beside their data.
_SIDE_FILE = re.compile(
    r".*\.(pbtxt|crc|md5|sha\d*|md|rst|ya?ml|toml|ini|cfg|xml|html|pdf|png|py|sh|ipynb|lock|avsc)"
    r"|_(success|(common_)?metadata|(started|committed)_\d+)|(readme|license)(\.txt)?|\w+sums"
    r"|_?(schema|meta(data)?|manifest|config|state|stats|info|dataset_\w+|file_?list)\.(json|txt)",
    re.IGNORECASE,
)
# Beside files with typed columns, text this short is a note on them.
_NOTE_BYTES = 2**16
_TYPED_FILE = re.compile(r"\.(parquet|orc|arrows?|feather|np[yz]|pth?)(\.\w+)?$", re.IGNORECASE)


def find_files(patterns: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Files, globs and folders, as one list in natural order: `day_2` comes before `day_10`."""
    files: dict[Path, Path] = {}
    for pattern in map(str, map(Path, patterns)):
        literal = os.path.lexists(pattern)
        matches = [pattern] if literal else glob.glob(pattern, recursive=True)  # noqa: PTH207
        found = [file for match in matches for file in _files_in(Path(match))]
        if not found:
            raise InputError(
                f"{pattern}: {'the folder has no files' if matches else 'no such file'}"
            )
        for file in found:
            if not file.is_file():
                raise InputError(f"{file} is not a regular file; save the trace to one first")
            files.setdefault(file.resolve(), file)
    return sorted(files.values(), key=lambda file: natural_key(str(file)))


def side_files(files: list[Path]) -> list[Path]:
    """Those that only describe the others, or are empty parts. One file alone is always data."""
    typed = any(_TYPED_FILE.search(file.name) for file in files)

    def is_side_file(name: str, size: int) -> bool:
        is_note = typed and name.lower().endswith((".json", ".txt", ".log")) and size < _NOTE_BYTES
        return bool(is_note or _SIDE_FILE.fullmatch(name) or not (size or _TYPED_FILE.search(name)))

    found = [file for file in files if is_side_file(file.name, file.stat().st_size)]
    return found if len(found) < len(files) else []


@contextmanager
def errors_naming(name: object) -> Iterator[None]:
    """Put the file's name on whatever goes wrong in reading it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise InputError(f"{name}: {cause}") from error


def natural_key(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def is_compressed(path: Path) -> bool:
    return _decompressor(path) is not None


def arrow_file(path: Path) -> Any:
    """Arrow takes a name that is not UTF-8 only as bytes."""
    return pa.OSFile(bytes(path))


def open_bytes(path: Path) -> IO[bytes]:
    decompress = _decompressor(path)
    if decompress is None:
        return path.open("rb")
    limit = max(MAX_EXPANSION * path.stat().st_size, ALWAYS_ALLOWED_BYTES)
    return io.BufferedReader(_Limited(decompress(path), limit), 2**16)


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    children = (child for child in path.iterdir() if not _NOT_DATA.match(child.name))
    return [file for child in children for file in _files_in(child)]


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name[-1] != "/" and "__MACOSX" not in name]
        if len(names) != 1:
            raise InputError(f"the archive holds {len(names)} files; unpack it and name the trace")
        return archive.open(names[0])


_BY_MAGIC: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh91AY&SY": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(arrow_file(path), "zstd"),
    b"\x04\x22\x4d\x18": lambda path: pa.input_stream(arrow_file(path), "lz4"),
}
# Other formats are zip files too, and bzip2's magic varies with its level.
_BY_SUFFIX: dict[str, Callable[[Path], Any]] = {".zip": _open_zip, ".bz2": bz2.open}


def _decompressor(path: Path) -> Callable[[Path], Any] | None:
    with path.open("rb") as file:
        head = file.read(16)
    known = (opener for magic, opener in _BY_MAGIC.items() if head.startswith(magic))
    return next(known, _BY_SUFFIX.get(path.suffix.lower()))


class _Limited(io.RawIOBase):
    def __init__(self, stream: Any, limit: int) -> None:
        self._stream = stream
        self._left = limit

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)
        self._left -= count
        if self._left < 0:
            raise InputError(f"it expands more than {MAX_EXPANSION:,} times; decompress it first")
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()

"""How far a shard was flushed, and the check that its files still reach that far.

RocksDB takes a log or a MANIFEST that is short or missing for the work of a crash: it opens with
older rows, and deletes the table files that it no longer knows of. Both kinds of file are only
ever appended to, so the length and checksum that they had at a flush must hold for as long as
they are needed. Table files carry checksums of their own.
"""

import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ssdcache.errors import StoreError
from ssdcache.store.files import LOGS

# For each file's name: its length, and the CRC-32 of that much of it.
Flushed = dict[str, list[int]]

_PIECE_BYTES = 2**22
# RocksDB writes a MANIFEST in blocks of records, each with a checksum, a length and a type.
_BLOCK_BYTES, _HEADER_BYTES = 2**15, 7


def measure(folder: Path, before: Flushed) -> Flushed:
    """The files as they are now, made durable. Only what was added since `before` is read."""
    flushed = {}
    # Logs first: RocksDB deletes one only after its MANIFEST says that it may.
    for path in sorted(folder.glob(LOGS)):
        with suppress(FileNotFoundError):
            flushed[path.name] = _grown(path, before)
    manifest = _current_manifest(folder)
    flushed[manifest.name] = _grown(manifest, before)
    return {name: extent for name, extent in flushed.items() if extent[0]}


def check(folder: Path, flushed: Flushed, first_needed_log: Callable[[], int]) -> None:
    """Raise unless all that was flushed is there. It changes no file."""
    manifest = _current_manifest(folder)
    if manifest.name not in flushed:
        _check_unrecorded(manifest, flushed)
    elif fault := _fault(manifest, *flushed[manifest.name]):
        raise StoreError(f"{manifest} {fault}")
    needed_from = first_needed_log()
    for name, extent in flushed.items():
        needed = name.endswith(".log") and _number(name) >= needed_from
        if needed and (fault := _fault(folder / name, *extent)):
            raise StoreError(
                f"{folder / name} {fault}, and by {manifest.name} its rows are in no table file: "
                "one of the two is damaged"
            )


def _check_unrecorded(manifest: Path, flushed: Flushed) -> None:
    """For a store of format 1, or one that was killed while RocksDB was opening it."""
    folder = manifest.parent
    for name in flushed:
        if name.startswith("MANIFEST") and _number(name) > _number(manifest.name):
            raise StoreError(f"{folder / 'CURRENT'} names {manifest.name}, and should name {name}")
    # A crash can tear the last record too, but then the log that it was to replace is still there.
    if _ends_in_a_record(manifest) and not any(log.stat().st_size for log in folder.glob(LOGS)):
        raise StoreError(f"{manifest} is cut short")


def _current_manifest(folder: Path) -> Path:
    current = folder / "CURRENT"
    if not current.is_file():
        raise StoreError(f"{current} is missing")
    named = re.fullmatch(rb"(MANIFEST-[0-9]{1,20})\n", current.read_bytes())
    if not named:
        raise StoreError(f"{current} is damaged")
    manifest = folder / named[1].decode()
    if not manifest.is_file():
        raise StoreError(f"{manifest}, which {current.name} names, is missing")
    return manifest


def _grown(path: Path, before: Flushed) -> list[int]:
    length, checksum = before.get(path.name, (0, 0))
    with path.open("rb") as file:
        file.seek(length)
        checksum = _checksum(file, os.fstat(file.fileno()).st_size - length, checksum)
        if file.tell() > length:
            os.fsync(file.fileno())
        return [file.tell(), checksum]


def _fault(path: Path, length: int, checksum: int) -> str | None:
    try:
        with path.open("rb") as file:
            found = _checksum(file, length, 0)
            if file.tell() < length:
                return f"is cut short, at {file.tell():,} of the {length:,} bytes that were flushed"
    except FileNotFoundError:
        return "is missing"
    return None if found == checksum else "has changed since it was flushed"


def _checksum(file: BinaryIO, length: int, checksum: int) -> int:
    while length > 0 and (piece := file.read(min(length, _PIECE_BYTES))):
        checksum, length = zlib.crc32(piece, checksum), length - len(piece)
    return checksum


def _ends_in_a_record(manifest: Path) -> bool:
    with manifest.open("rb") as file:
        file.seek(manifest.stat().st_size // _BLOCK_BYTES * _BLOCK_BYTES)
        block, at = file.read(), 0
    while at < len(block):
        at += _HEADER_BYTES + int.from_bytes(block[at + 4 : at + 6], "little")
    return at > len(block)


def _number(name: str) -> int:
    return int(re.sub("[^0-9]", "", name))

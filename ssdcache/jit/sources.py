"""Checksums the source that compiled code can depend on: a module, and what it imports."""

import functools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

_LIBRARY = Path(__file__).parents[1]
_IMPORT = re.compile(r"^(?:from (\.*)([\w.]*) import (\([^)]*\)|.*)|import ([\w.]+))", re.M)


@functools.cache
def source_checksum(file: Path) -> int:
    """Call it while the module is imported, so that it stands for the code that runs."""
    found, waiting = set(), [file]
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += _read(each)[1]
    return zlib.crc32(repr(sorted(_read(each)[0] for each in found)).encode())


@functools.cache
def _read(file: Path) -> tuple[int, list[Path]]:
    source = file.read_text(encoding="utf-8") if file.is_file() else ""
    # The simulator's plain modules lead to most of its source, which no kernel uses.
    followed = _LIBRARY in file.parents or "ssdcache.jit" in source
    return zlib.crc32(source.encode()), list(_imported(file, source)) if followed else []


def _imported(file: Path, source: str) -> Iterator[Path]:
    """The files of the library, and of the file's own package, that it imports at its top level."""
    for dots, origin, names, plain in _IMPORT.findall(source):
        package, *inner = (origin or plain).split(".")
        top = (file.parents[len(dots) - 1] if dots else _LIBRARY.parent) / package
        if dots or top == _LIBRARY or top in file.parents:
            module = top.joinpath(*inner)
            if module.is_dir():
                stems = ["__init__", *re.findall(r"\w+", names)]
                yield from (module / f"{stem}.py" for stem in stems)
            else:
                yield module.with_suffix(".py")

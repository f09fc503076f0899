"""A file's text: all of it, or its first lines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sim.traces.formats.files import open_bytes
from ssdcache.errors import InputError

MAX_LINE_BYTES = 2**24
_HEAD_LINES = 200
# Fewer lines will do where they are very long.
_HEAD_CHARACTERS, _FEWEST_LINES = 2**20, 5


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    utf8 = encoding in (None, "utf-8")
    try:
        with io.TextIOWrapper(open_bytes(path), "utf-8-sig" if utf8 else encoding) as text:
            yield text
    except UnicodeError as error:
        raise InputError(
            f"it is not {encoding or 'UTF-8'} text ({error}); "
            "name its encoding with --encoding, such as cp1252 or gbk"
        ) from error


def head_lines(path: Path, encoding: str | None) -> list[str]:
    lines: list[str] = []
    characters = 0
    with open_text(path, encoding) as text:
        while len(lines) < _HEAD_LINES and (
            characters < _HEAD_CHARACTERS or len(lines) < _FEWEST_LINES
        ):
            line = text.readline(MAX_LINE_BYTES + 1)
            if len(line) > MAX_LINE_BYTES:
                raise InputError(f"line {len(lines) + 1} is longer than {MAX_LINE_BYTES:,} bytes")
            if "\0" in line:
                raise InputError(
                    f"line {len(lines) + 1} has a zero byte, so the file is damaged or is not text"
                )
            if not line:
                break
            lines.append(line)
            characters += len(line)
    return lines

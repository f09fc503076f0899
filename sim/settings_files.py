"""The small files that describe a run: tables, device profiles and generator configs."""

from pathlib import Path

from ssdcache.errors import InputError

MAX_BYTES = 2**24


def read_settings(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
    return text

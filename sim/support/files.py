"""Small files that we read, and files that we write: whole or not at all, never over an input."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ssdcache.errors import Error, InputError

MAX_SETTINGS_BYTES = 2**24
# What must not outlive a command that is stopped by a signal.
_leftovers: set[Path] = set()


def read_settings(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_SETTINGS_BYTES + 1)
    if len(text) > MAX_SETTINGS_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_SETTINGS_BYTES:,} bytes")
    return text


def check_output(path: Path, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse now what would otherwise fail, or do harm, after a long run."""
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"cannot write {path}: it is not a regular file")
            if any(path.samefile(source) for source in inputs):
                raise InputError(f"cannot write {path}: it is one of the inputs")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which replaces `path` only if the block finishes."""
    target = path.resolve()
    draft = target.with_name(f".ssdcache-{os.getpid()}-{id(target):x}.part")
    try:
        with removed_if_killed(draft):
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def removed_if_killed(path: Path) -> Iterator[None]:
    _leftovers.add(path)
    try:
        yield
    finally:
        _leftovers.discard(path)


def remove_leftovers() -> None:
    """For a process that is about to exit without unwinding."""
    for path in list(_leftovers):
        with suppress(OSError):
            if path.is_dir():
                # Renamed first, so that RocksDB's threads can create nothing more in it.
                shutil.rmtree(path.rename(path.with_suffix(".removing")), ignore_errors=True)
            else:
                path.unlink()

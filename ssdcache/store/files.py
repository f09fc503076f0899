"""Copying, syncing and removing a store's files."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ssdcache.errors import StoreError

# Where Linux lists a process's open files. An open store is reached through it.
DESCRIPTORS = "/proc/self/fd"
# Table files never change, and so can be shared between stores. Staged ones await an import.
TABLES, STAGED = "*.sst", "import*.tmp"
LOGS = "[0-9]*.log"
METADATA = "CURRENT", "IDENTITY", "MANIFEST-*", "OPTIONS-*"


def matching(folder: Path, *patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in sorted(folder.glob(pattern))]


def copy_database(source: Path, target: Path, share: Callable[[Path, Path], None]) -> None:
    """Of one that nobody is writing to. `share` gives a table file its new name."""
    make_folder_like(source, target)
    for file in matching(source, *METADATA, LOGS):
        shutil.copyfile(file, target / file.name)
    for file in matching(source, TABLES, STAGED):
        share(file, target / file.name)


def make_folder_like(source: Path, folder: Path) -> None:
    """No more open than `source`, and private if that is gone."""
    folder.mkdir(0o700 | (source.stat().st_mode & 0o077 if source.exists() else 0))


def link_or_copy(file: Path, name: Path) -> None:
    try:
        os.link(file, name)
    except OSError:  # file systems refuse with all kinds of error
        shutil.copyfile(file, name)


def sync_files(folder: Path) -> None:
    for path in [*folder.iterdir(), folder]:
        sync_path(path)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """As much as it can. `shutil.rmtree` needs a descriptor for each level; this needs one."""
    with suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            return path.unlink()
        with suppress(OSError):
            for child in list(path.iterdir()):
                remove(child)
        path.rmdir()


def with_real_paths(message: str) -> str:
    """While the store that it speaks of is open."""
    return re.sub(rf"{DESCRIPTORS}/\d+", lambda found: os.path.realpath(found[0]), message)


@contextmanager
def failing_as(failure: type[StoreError], action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(with_real_paths(f"cannot {action}: {error}")) from error
    except StoreError as error:
        error.args = (with_real_paths(str(error)),)
        raise

"""What must not outlive a command that is stopped by a signal."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_paths: set[Path] = set()


@contextmanager
def removed_if_killed(path: Path) -> Iterator[None]:
    _paths.add(path)
    try:
        yield
    finally:
        _paths.discard(path)


def remove_leftovers() -> None:
    """For a process that is about to exit without unwinding."""
    for path in list(_paths):
        with suppress(OSError):
            if path.is_dir():
                # Renamed first, so that RocksDB's threads can create nothing more in it.
                shutil.rmtree(path.rename(path.with_suffix(".removing")), ignore_errors=True)
            else:
                path.unlink()

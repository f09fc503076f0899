"""Small files that we read, and files that we write: whole or not at all, never over an input."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ssdcache.errors import Error, InputError

MAX_SETTINGS_BYTES = 2**24
_REMOVALS = 10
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
    """Yield a draft to write, which replaces `path` only if the block finishes.

    A file that is replaced keeps its permissions.
    """
    target = path.resolve()
    draft = target.with_name(f".ssdcache-{os.getpid()}-{id(target):x}.part")
    try:
        with removed_if_killed(draft):
            if replaces := target.exists():
                draft.touch(0o600, exist_ok=False)
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            if replaces:
                _take_permissions(target, draft)
            draft.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def share_like(folder: Path, sources: Sequence[Path]) -> None:
    """Open a private folder and its files to the users who can read all `sources`, and no more."""
    readers = readers_of(sources, folder)
    for file in folder.iterdir():
        file.chmod(0o600 | readers)
    folder.chmod(0o700 | readers | readers >> 2)


def readers_of(sources: Sequence[Path], folder: Path) -> int:
    """The bits of a mode that let just those who can read all `sources` read a file in `folder`."""
    group = folder.stat().st_gid
    readers = 0o044 if sources else 0
    for source in map(Path.resolve, sources):
        readers &= _permitted(source, group)
        for parent in source.parents:
            readers &= _permitted(parent, group) << 2  # passing through is the lowest bit
    return readers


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
                # RocksDB's threads may add a file meanwhile, but none once its folder is gone.
                for _ in range(_REMOVALS):
                    shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()


def _take_permissions(old: Path, new: Path) -> None:
    owner = old.stat()
    with suppress(OSError):  # only root can give a file away
        os.chown(new, owner.st_uid, -1)
    with suppress(OSError):
        os.chown(new, -1, owner.st_gid)
    shutil.copystat(old, new)  # with its access control list
    new.touch()
    if new.stat().st_gid != owner.st_gid:
        new.chmod(owner.st_mode & 0o700 | _permitted(old, new.stat().st_gid))


def _permitted(path: Path, group: int) -> int:
    """The bits of a mode for what `path` surely allows that group, and everyone else."""
    try:
        found = path.stat()
        # With an access control list, the group's bits are only an upper limit.
        listed = hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return 0
    if found.st_gid == group and not listed:
        return found.st_mode & 0o077
    everyone = found.st_mode & found.st_mode >> 3 & 0o007
    return everyone << 3 | everyone

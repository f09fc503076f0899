"""The lasting copies of rows that state dicts refer to: making, finding, listing and pruning them.

A snapshot is a checkpoint that is named after its revision, so unchanged rows share one.
"""

import mmap
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssdcache.errors import InputError, StateError, StoreError
from ssdcache.store.copying import checkpoint, open_to_copy
from ssdcache.store.description import NAME, read_description
from ssdcache.store.parts import stores_in
from ssdcache.store.scratch import Scratch
from ssdcache.torch.reference import is_reference, plain

_PREFIX = "snapshot-"
_REVISION_FIELD = '"revision": "'
# Snapshots take much room from this size on, if it is also this many times the largest of them.
_MUCH_BYTES, _MANY_COPIES = 2**28, 3
_warned_at_bytes: dict[Path, int] = {}

PathLike = str | os.PathLike[str]


class Snapshot(NamedTuple):
    path: Path
    created: datetime
    size_bytes: int  # snapshots share files, so together they may take less


def default_directory() -> Path:
    return Path(os.environ.get("SSDCACHE_DIR") or "ssdcache-rows").absolute()


def directory_beside(store: Path) -> Path:
    return store.with_name(f"{store.name}.snapshots")


def snapshot_in(directory: Path, revision: str, write: Callable[[Path], None]) -> Path:
    """`write` makes a checkpoint of that revision, and is called only if there is none."""
    folder = directory / f"{_PREFIX}{revision}"
    if has_revision(folder, revision):
        return folder
    if folder.exists():  # someone has opened it as a store, and trained on it
        return snapshot_in(directory_beside(folder), revision, write)
    write(folder)
    _warn_of_room(directory)
    return folder


def snapshot_in_parts(directory: Path, revision: str, write: Callable[[Path], None]) -> Path:
    """`write` adds the parts that are missing, which other ranks may be doing too."""
    folder = directory / f"{_PREFIX}{revision}"
    if stores_in(folder) and not has_revision(folder, revision):
        return snapshot_in_parts(directory_beside(folder), revision, write)
    write(folder)
    _warn_of_room(directory)
    return folder


def copy_closed_store(store: Path, revision: str, folder: Path) -> None:
    with closing(open_to_copy(store)) as source:
        if source.revision != revision:
            raise StateError(f"the rows in {store} have changed since this module closed it")
        checkpoint(source, folder)


def has_revision(folder: Path, revision: str) -> bool:
    found = map(read_description, stores_in(folder).values())
    return {each and each.revision for each in found} == {revision}


def describe(folder: Path, revision: str, directory: Path) -> dict[str, Any]:
    """Several ways to the folder, of which one holds after the project has moved."""
    return {
        "revision": revision,
        "folder": str(folder),
        "from_cwd": os.path.relpath(folder),
        "from_directory": os.path.relpath(folder, directory),
    }


def find(reference: Mapping[str, Any], directory: Path) -> Path:
    revision, made_in = reference["revision"], Path(reference["folder"])
    named = f"{_PREFIX}{revision}"
    near = Path(os.path.normpath(directory / reference.get("from_directory", named)))
    folders = [near, made_in, Path(reference.get("from_cwd", made_in)).absolute()]
    directories = [directory, default_directory(), *map(directory_beside, folders)]
    for folder in [*folders, *(each / named for each in directories)]:
        if has_revision(folder, revision):
            return folder
    problem = f"the state dict refers to the rows that {made_in} had when it was made"
    if made_in.is_dir():
        raise StateError(f"{problem}. They have changed since, or their trainer did not close them")
    raise StateError(
        f"{problem}, and that is gone. If it was moved, name the folder that it is in now as "
        "directory= or $SSDCACHE_DIR, or restore() it first"
    )


def list_snapshots(directory: PathLike | None = None) -> list[Snapshot]:
    """Oldest first. `directory` is a module's, and by default that of a module without `path`."""
    found = []
    for folder in Path(directory or default_directory()).absolute().glob(f"{_PREFIX}*"):
        with suppress(FileNotFoundError, NotADirectoryError):
            store = min(stores_in(folder).values(), default=folder)
            created = datetime.fromtimestamp((store / NAME).stat().st_mtime)
            found.append(Snapshot(folder, created, sum(_file_sizes(folder).values())))
    return sorted(found, key=lambda snapshot: snapshot.created)


def prune_snapshots(directory: PathLike | None = None, *, keep: Iterable[Any]) -> list[Snapshot]:
    """Delete the snapshots that nothing in `keep` refers to, and return them.

    It has state dicts, and files or folders in which some were saved.
    """
    if isinstance(keep, str | os.PathLike | Mapping):
        keep = [keep]
    snapshots, kept = list_snapshots(directory), set()
    for each in keep:
        if not (revisions := set(_revisions_in(each))):
            name = "a state dict" if isinstance(each, Mapping) else each
            raise InputError(f"{name} refers to no snapshot that can be seen, so none was deleted")
        kept |= {f"{_PREFIX}{revision}" for revision in revisions}
    pruned = [snapshot for snapshot in snapshots if snapshot.path.name not in kept]
    for snapshot in pruned:
        try:
            # Moved aside first, so that no half of one is ever found.
            with closing(Scratch(snapshot.path.parent)) as scratch:
                snapshot.path.rename(scratch.path / "pruned")
        except FileNotFoundError:  # another rank was first
            pass
        except OSError as error:
            raise StoreError(f"cannot delete {snapshot.path}: {error.strerror}") from error
    return pruned


def _revisions_in(saved: Any) -> Iterator[str]:
    """Files are searched and not loaded, which takes any format and runs no code of theirs."""
    if isinstance(saved, str | os.PathLike):
        path = Path(saved)
        if not path.exists():
            raise InputError(f"{path} does not exist, so no snapshot was deleted")
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file() and file.stat().st_size and file.name != NAME:
                with (
                    file.open("rb") as opened,
                    mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as content,
                ):
                    yield from _search(content)
    elif isinstance(saved, Mapping | list | tuple):
        for value in saved.values() if isinstance(saved, Mapping) else saved:
            if not isinstance(value, str | os.PathLike):
                yield from _revisions_in(value)
    elif is_reference(saved):
        yield from _search(plain(saved).cpu().float().numpy().tobytes())


def _search(content: Any) -> Iterator[str]:
    """A reference has a value for each character, in whatever type its state dict was cast to."""
    field = np.frombuffer(_REVISION_FIELD.encode(), np.uint8)
    as_bf16 = field.astype("<f4").view("<u4") >> 16
    for dtype, shift in (("<u1", 0), ("<f2", 0), ("<f4", 0), ("<f8", 0), ("<u2", 16)):
        marker = (as_bf16 if shift else field).astype(dtype).tobytes()
        for found in re.finditer(re.escape(marker), content):
            end = found.end() + 16 * np.dtype(dtype).itemsize
            values = np.frombuffer(content[found.end() : end], dtype)
            values = (values.astype("<u4") << shift).view("<f4") if shift else values
            yield values.astype(np.uint8).tobytes().decode(errors="replace")


def _file_sizes(folder: Path) -> dict[int, int]:
    """By inode."""
    found = [file.stat() for store in stores_in(folder).values() for file in store.glob("*/*")]
    return {each.st_ino: each.st_size for each in found}


def _warn_of_room(directory: Path) -> None:
    """Again whenever they have doubled."""
    with suppress(FileNotFoundError):
        sizes = [_file_sizes(folder) for folder in directory.glob(f"{_PREFIX}*")]
        total = sum({inode: size for each in sizes for inode, size in each.items()}.values())
        largest, free = max(sum(each.values()) for each in sizes), shutil.disk_usage(directory).free
        much = total > max(_MUCH_BYTES, _MANY_COPIES * largest) or total - largest > free
        if much and total >= 2 * _warned_at_bytes.get(directory, 0):
            _warned_at_bytes[directory] = total
            warnings.warn(
                f"the {len(sizes)} snapshots in {directory} take {total / 2**30:,.2f} GiB, and "
                f"{free / 2**30:,.1f} GiB are free. Each state_dict() of changed rows adds one; "
                f"ssdcache.torch.prune_snapshots({str(directory)!r}, keep=[your saved files]) "
                "deletes the others",
                stacklevel=2,
            )

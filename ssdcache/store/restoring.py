"""Replaces a store's rows by a checkpoint's, and leaves the checkpoint as it is.

The copy is made aside first, so running out of space changes nothing. While the two are exchanged
the folder has no description, so a crash cannot leave a store that mixes them.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ssdcache.errors import StoreError
from ssdcache.store.description import NAME, sync_path
from ssdcache.store.links import database_files
from ssdcache.store.lock import lock, unlock
from ssdcache.store.store import Store


@contextmanager
def restoring(folder: Path, checkpoint: Store) -> Iterator[None]:
    """Copy on entering, and exchange on leaving. In between, close the store in `folder`."""
    draft = folder / "restoring.tmp"
    try:
        shutil.rmtree(draft, ignore_errors=True)
        _copy(checkpoint, draft)
        yield
        with ExitStack() as held:
            held.callback(unlock, lock(folder))
            _exchange(folder, draft)
    except OSError as error:
        raise StoreError(f"cannot restore {checkpoint.folder} to {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy(checkpoint: Store, draft: Path) -> None:
    for shard in checkpoint.shards:
        copy = draft / shard.folder.name
        copy.mkdir(parents=True)
        for file in database_files(shard.folder):
            # Only table files never change, and so can be shared.
            if file.suffix != ".sst" or not _linked(file, copy / file.name):
                sync_path(shutil.copyfile(file, copy / file.name))
        sync_path(copy)
    sync_path(shutil.copyfile(checkpoint.folder / NAME, draft / NAME))


def _linked(file: Path, name: Path) -> bool:
    try:
        os.link(file, name)
    except OSError:  # as on another file system
        return False
    return True


def _exchange(folder: Path, draft: Path) -> None:
    (folder / NAME).unlink()
    sync_path(folder)
    for shard in list(folder.glob("shard-[0-9]*")):
        shard.rename(draft / f"old-{shard.name}")
    for shard in list(draft.glob("shard-*")):
        shard.rename(folder / shard.name)
    sync_path(folder)
    (draft / NAME).rename(folder / NAME)
    sync_path(folder)

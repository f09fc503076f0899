"""Copies a store, by hard links where it can. The copy appears whole or not at all."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ssdcache.errors import StoreError
from ssdcache.store import flushed
from ssdcache.store.description import Description, shard_folder, sync_path, write_description
from ssdcache.store.shard import Shard


def write_checkpoint(folder: Path, shards: Sequence[Shard], description: Description) -> None:
    draft = folder.with_name(f".{folder.name}.{os.getpid()}.part")
    try:
        _remove_drafts_of_dead_processes(folder)
        _remove(draft)
        # A descriptor is held back, so that the draft can be removed even if they run out.
        with Path(os.devnull).open("rb"):
            draft.mkdir(parents=True)
            extents = []
            for number, shard in enumerate(shards):
                shard.checkpoint(shard_folder(draft, number))
                extents.append(flushed.measure(shard_folder(draft, number), {}))
            write_description(draft, replace(description, flushed=extents))
        draft.rename(folder)
        sync_path(folder.parent)
    except OSError as error:
        raise StoreError(f"cannot create {folder}: {error.strerror}") from error
    finally:
        _remove(draft)


def _remove_drafts_of_dead_processes(folder: Path) -> None:
    for draft in folder.parent.glob(f".{glob.escape(folder.name)}.*.part"):
        process = draft.name.removeprefix(f".{folder.name}.").removesuffix(".part")
        if process.isdecimal() and len(process) < 10 and not psutil.pid_exists(int(process)):
            _remove(draft)


def _remove(path: Path) -> None:
    """`shutil.rmtree` needs a descriptor for each level; this needs one in all."""
    with suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            return path.unlink()
        with suppress(OSError):
            for child in list(path.iterdir()):
                _remove(child)
        path.rmdir()

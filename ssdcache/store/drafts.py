"""A checkpoint is drafted beside its folder, and so appears whole or not at all."""

import glob
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ssdcache.errors import StoreError
from ssdcache.store.files import failing_as, make_folder_like, remove, sync_path
from ssdcache.store.scratch import Scratch, remove_abandoned

# In the store, it says where a draft is, so that the next opening can clear that away.
_NOTE = "checkpoint.tmp"


@contextmanager
def drafted(folder: Path, store: Path, *, read_only: bool = False) -> Iterator[Path]:
    """Yield an empty folder, no more open than `store`, which becomes `folder` if all goes well."""
    with failing_as(StoreError, f"create {folder}"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Drafts of format 2 were named after their folder and their process.
        remove_abandoned(folder.parent, f".{glob.escape(folder.name)}.[0-9]*.part")
        if not read_only:
            with suppress(OSError):
                (store / _NOTE).write_bytes(bytes(folder.parent))
        try:
            with closing(Scratch(folder.parent)) as scratch:
                draft = scratch.path / "checkpoint"
                make_folder_like(store, draft)
                yield draft
                draft.rename(folder)
                try:
                    sync_path(folder.parent)
                except OSError:
                    folder.rename(draft)
                    raise
        finally:
            if not read_only:
                remove(store / _NOTE)


def remove_abandoned_draft(store: Path) -> None:
    with suppress(OSError, ValueError):
        remove_abandoned(Path(os.fsdecode((store / _NOTE).read_bytes())))
    remove(store / _NOTE)

"""One generation of a store's files: its shards, which are opened, copied and closed together."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np

from ssdcache.arrays import Array
from ssdcache.errors import StoreError
from ssdcache.jit.hashing import mix
from ssdcache.store import flushed
from ssdcache.store.description import Description
from ssdcache.store.files import copy_database, link_or_copy, sync_files, sync_path
from ssdcache.store.options import read_options, rocksdb_options, set_recovery, write_options
from ssdcache.store.scratch import Scratch
from ssdcache.store.settings import StoreSettings
from ssdcache.store.shard import Shard


class Generation:
    def __init__(
        self,
        root: Path,
        description: Description,
        settings: StoreSettings,
        *,
        statistics: bool = False,
        log: bool = True,
        read_only: bool = False,
    ) -> None:
        self.settings = replace(settings, shards=description.shards)
        self.options = rocksdb_options(self.settings, statistics=statistics)
        self.compacting = True
        self._read_only = read_only
        self._opened = ExitStack()
        access = self.options, read_options(settings), write_options(log=log)
        self.shards = [
            Shard(folder, description.shape, *access) for folder in description.shard_folders(root)
        ]

    def create(self) -> None:
        self.options.create_if_missing(True)
        with ExitStack() as opened:
            self._open_shards(opened, StoreError, writable=True)
            self._opened = opened.pop_all()

    def open(self, description: Description, failure: type[StoreError], cut_logs: bool) -> None:
        """Check the files against `description`, and finish the import that it may speak of.

        With `cut_logs`, what follows the flushed part of a log may be damaged, and is then dropped.
        """
        self.options.create_if_missing(False)
        set_recovery(self.options, logs_checked=cut_logs and bool(description.flushed))
        with ExitStack() as opened:
            if self._read_only:
                self._make_stand_ins(opened)
            # Opening a shard deletes files, so all are checked before any is opened.
            for shard, extents in self._with_extents(description.flushed):
                if description.importing:
                    shard.restore_ingested(failure)
                flushed.check(shard.folder, extents, partial(shard.first_needed_log, failure))
            self._open_shards(opened, failure, not self._read_only or description.importing)
            if description.importing:
                for shard in self.shards:
                    shard.ingest(failure, move=not self._read_only)
            self._opened = opened.pop_all()

    def stop_compacting(self) -> None:
        """From the next opening on."""
        self.options.set_disable_auto_compactions(True)
        self.compacting = False

    def measure(self, before: list[flushed.Flushed] | None) -> list[flushed.Flushed]:
        return [
            flushed.measure(shard.folder, extents) for shard, extents in self._with_extents(before)
        ]

    def copy_to(self, folders: list[Path], check: Callable[[], None] = lambda: None) -> None:
        """Durably, and by hard links where it can. `check` is called often, and may raise."""

        def share(file: Path, name: Path) -> None:
            check()
            link_or_copy(file, name)

        for shard, folder in zip(self.shards, folders, strict=True):
            if self._read_only:
                copy_database(shard.folder, folder, share)
            else:
                shard.checkpoint(folder)
            sync_files(folder)
        sync_path(folders[0].parent)

    def split(self, keys: Array) -> Iterator[tuple[Shard, Array]]:
        """Each shard that owns some of the keys, and their positions. Part of the format."""
        owners = mix(keys.astype(np.uint64)) % np.uint64(len(self.shards))
        for number, shard in enumerate(self.shards):
            positions = np.flatnonzero(owners == number)
            if len(positions):
                yield shard, positions

    def close(self) -> None:
        self._opened.close()

    def _make_stand_ins(self, opened: ExitStack) -> None:
        """rocksdict writes into every folder that it opens, even to read.

        So a reader opens a private copy, with symbolic links for the table files. The store stays
        untouched, and may lie on a read-only mount.
        """
        scratch = Scratch()
        opened.callback(scratch.close)
        self.options.set_disable_auto_compactions(True)
        # A scan must not skip over old versions of a row, if it is to check every block.
        self.options.set_max_sequential_skip_in_iterations(2**62)
        for shard in self.shards:
            shard.stand_in = scratch.path / shard.folder.name
            copy_database(shard.folder, shard.stand_in, lambda file, name: name.symlink_to(file))

    def _open_shards(self, opened: ExitStack, failure: type[StoreError], writable: bool) -> None:
        for shard in self.shards:
            shard.open(failure, writable)
            opened.callback(shard.close)

    def _with_extents(
        self, extents: list[flushed.Flushed] | None
    ) -> Iterator[tuple[Shard, flushed.Flushed]]:
        return zip(self.shards, extents or repeat({}), strict=False)

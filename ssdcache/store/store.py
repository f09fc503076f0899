"""The store: a folder of shards, read and written in sorted batches."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from ssdcache.arrays import Array
from ssdcache.errors import StoreError
from ssdcache.jit.hashing import mix
from ssdcache.rows.shape import RowShape
from ssdcache.store.manifest import (
    Manifest,
    draft_manifest,
    publish_manifest,
    read_manifest,
    sync_folder,
)
from ssdcache.store.options import allows_direct_io, read_options, rocksdb_options, write_options
from ssdcache.store.settings import StoreSettings
from ssdcache.store.shard import Shard

# A batch get holds a block for each key until it returns, and a tiny one is not worth a thread.
_READ_CHUNK_KEYS = range(16, 1025)
_PIECE_BYTES = 32 * 2**20


class Store:
    """Keys are given sorted and distinct, and rows as stored elements. One caller at a time."""

    def __init__(
        self,
        folder: Path,
        shape: RowShape,
        seed: int,
        settings: StoreSettings,
        statistics: bool,
        *,
        log: bool = True,
    ) -> None:
        wanted = Manifest(**asdict(shape), seed=seed, shards=settings.shards)
        self._piece_rows = max(_PIECE_BYTES // max(shape.row_bytes, 128), 1)
        try:
            with ExitStack() as opened:
                found = read_manifest(folder, wanted)
                self._manifest = found or wanted
                if not found:
                    draft_manifest(folder, wanted)
                direct_io = settings.direct_io and allows_direct_io(folder)
                self.settings = replace(settings, shards=self._manifest.shards, direct_io=direct_io)
                self._options = rocksdb_options(self.settings, statistics=statistics)
                self._options.create_if_missing(not found)
                access = self._options, read_options(settings), write_options(log=log)
                self.shards = []
                for number in range(self.settings.shards):
                    home = folder / f"shard-{number}"
                    # Checked here because even a failed open leaves files behind.
                    if found and not (home / "CURRENT").is_file():
                        raise StoreError(f"cannot open {folder}: {home / 'CURRENT'} is missing")
                    self.shards.append(Shard(home, shape, *access))
                    opened.callback(self.shards[-1].close)
                if not found:
                    publish_manifest(folder)
                self._readers = opened.enter_context(
                    ThreadPoolExecutor(settings.read_threads, "ssdcache-read")
                )
                self._opened = opened.pop_all()
        except OSError as error:
            raise StoreError(f"cannot open {folder}: {error.strerror}") from error

    def read(self, keys: Array) -> Iterator[tuple[Array, Array]]:
        """Yield (positions in `keys`, rows) for the keys that are stored, a chunk at a time."""
        even_share = -(-len(keys) // self.settings.read_threads)
        size = min(max(even_share, _READ_CHUNK_KEYS[0]), _READ_CHUNK_KEYS[-1])
        chunks = [
            (shard, positions[start : start + size])
            for shard, positions in self._split(keys)
            for start in range(0, len(positions), size)
        ]

        def get(chunk: tuple[Shard, Array]) -> tuple[Array, Array]:
            shard, positions = chunk
            found, rows = shard.get(keys[positions])
            return positions[found], rows

        return self._readers.map(get, chunks) if len(chunks) > 1 else map(get, chunks)

    def write(self, keys: Array, rows: Array) -> None:
        for shard, positions in self._split(keys):
            shard.put(keys[positions], rows if len(positions) == len(keys) else rows[positions])

    def load(self, keys: Array, rows: Array) -> None:
        """Write in bulk and durably, past the log and the memtables."""
        for shard, positions in self._split(keys):
            shard.ingest(keys[positions], rows[positions])

    def scan(self) -> Iterator[tuple[Array, Array]]:
        """Yield (keys, rows) for all that is stored. It holds no cursor between pieces."""
        for shard in self.shards:
            keys, rows = shard.scan(0, self._piece_rows)
            while len(keys):
                first_key = int(keys[-1]) + 1
                yield keys, rows
                keys, rows = shard.scan(first_key, self._piece_rows)

    def pieces(self, rows: int) -> Iterator[slice]:
        """Cut bulk work on that many rows into pieces of bounded memory."""
        return (slice(at, at + self._piece_rows) for at in range(0, rows, self._piece_rows))

    def sync(self) -> None:
        """Make all that was written durable."""
        for shard in self.shards:
            shard.sync()

    def reopen(self) -> None:
        for shard in self.shards:
            shard.reopen()

    def checkpoint(self, folder: Path) -> None:
        """Copy the store, by hard links where it can. The copy appears whole or not at all."""
        draft = folder.with_name(f".{folder.name}.{os.getpid()}.part")
        try:
            draft_manifest(draft, self._manifest)
            for number, shard in enumerate(self.shards):
                shard.checkpoint(draft / f"shard-{number}")
            publish_manifest(draft)
            draft.rename(folder)
            sync_folder(folder.parent)
        except OSError as error:
            raise StoreError(f"cannot create {folder}: {error.strerror}") from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def statistics(self) -> str:
        return self._options.get_statistics() or ""

    def close(self) -> None:
        self._opened.close()

    def _split(self, keys: Array) -> Iterator[tuple[Shard, Array]]:
        """Each shard that owns some of the keys, and their positions. Part of the format."""
        key_shards = mix(keys.astype(np.uint64)) % np.uint64(len(self.shards))
        for number, shard in enumerate(self.shards):
            positions = np.flatnonzero(key_shards == number)
            if len(positions):
                yield shard, positions

"""The store: a folder of shards, read and written in sorted batches."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np

from ssdcache.arrays import Array
from ssdcache.errors import StateError, StoreError, WriteError
from ssdcache.jit.hashing import mix
from ssdcache.rows.codec import initial_rows
from ssdcache.rows.regions import DEFAULT_REGIONS, Regions
from ssdcache.rows.shape import RowShape
from ssdcache.store import flushed
from ssdcache.store.checkpoint import write_checkpoint
from ssdcache.store.description import (
    FORMAT,
    NAME,
    Description,
    begin_creation,
    read_description,
    shard_folder,
    write_description,
)
from ssdcache.store.lock import lock, unlock
from ssdcache.store.options import (
    allows_direct_io,
    opens_for_direct_io,
    read_options,
    rocksdb_options,
    set_recovery,
    write_options,
)
from ssdcache.store.settings import StoreSettings
from ssdcache.store.shard import Cursor, Shard
from ssdcache.threads import Threads

# A batch get holds a block for each key until it returns, and a tiny one is not worth a thread.
_READ_CHUNK_KEYS = range(16, 1025)
# A limit on the process's memory counts whole stacks, which are usually 8 MiB each.
_READ_STACK_BYTES = 2**20
_PIECE_BYTES = 32 * 2**20

# What is left of a scan of the whole store.
Scan = list[tuple[Shard, Cursor]]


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
        regions: Regions = (),
        read_only: bool = False,
    ) -> None:
        """Without `regions`, an existing store keeps its own."""
        self.folder, self.shape, self.seed = folder, shape, seed
        self.read_only = read_only
        self.keeps_statistics = statistics
        self.compacting = True
        self._piece_rows = max(_PIECE_BYTES // max(shape.row_bytes, 128), 1)
        try:
            with ExitStack() as held:
                if not read_only:
                    folder.mkdir(parents=True, exist_ok=True)
                held.callback(unlock, lock(folder, shared=read_only))
                wanted = Description(
                    **asdict(shape), seed=seed, shards=settings.shards, regions=regions
                )
                found = read_description(folder, wanted)
                if read_only and not found:
                    raise StoreError(f"{folder} is not a store: it has no {NAME}")
                self._description = found or replace(wanted, regions=regions or DEFAULT_REGIONS)
                self.revision = self._description.revision or _new_revision()
                """A name for the stored rows as they are now. Every write changes it."""
                self.updates = np.array([self._description.updates], np.int64)
                """How many updates the rows have had. Whoever makes one counts it here."""
                if not found:
                    begin_creation(folder)
                direct_io = settings.direct_io and (
                    opens_for_direct_io(folder / NAME) if read_only else allows_direct_io(folder)
                )
                self.settings = replace(
                    settings, shards=self._description.shards, direct_io=direct_io
                )
                self._options = rocksdb_options(self.settings, statistics=statistics)
                writing = None if read_only else write_options(log=log)
                access = self._options, read_options(settings), writing
                numbers = range(self.settings.shards)
                self.shards = [Shard(shard_folder(folder, n), shape, *access) for n in numbers]
                self._open(StoreError, new=not found, logs_checked=bool(self._description.flushed))
                held.callback(self._record_revision)
                for shard in self.shards:
                    held.callback(shard.close)
                self._readers = Threads(settings.read_threads, "ssdcache-read", _READ_STACK_BYTES)
                held.callback(self._readers.stop)
                self._held = held.pop_all()
        except OSError as error:
            raise StoreError(f"cannot open {folder}: {error.strerror}") from error

    @property
    def damaged(self) -> bool:
        return any(shard.damaged for shard in self.shards)

    def require_writable(self) -> None:
        if self.read_only:
            raise StateError(f"{self.folder} was opened with read_only=True")

    def initial(self, keys: Array) -> Array:
        """The rows of keys that were never stored."""
        return initial_rows(self.shape, self.seed, keys, self._description.regions)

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

        if len(chunks) < 2:
            yield from map(get, chunks)
            return
        reading = deque(self._readers.submit(partial(get, chunk)) for chunk in chunks)
        try:
            while reading:
                yield reading.popleft().result()
        finally:
            # A shard cannot be closed or reopened while a thread reads it.
            for outcome in reading:
                with suppress(Exception):
                    outcome.result()

    def write(self, keys: Array, rows: Array) -> None:
        for shard, positions in self._split(keys):
            self.revision = _new_revision()
            shard.put(keys[positions], rows if len(positions) == len(keys) else rows[positions])

    def stage(self, keys: Array, rows: Array) -> None:
        """Write in bulk, past the log and the memtables, for `commit` to add. Keys must ascend."""
        for shard, positions in self._split(keys):
            shard.stage(keys[positions], rows[positions])

    def commit(self, added: Callable[[int], None] = lambda shard: None) -> None:
        """Add what is staged, durably. Each shard takes all of its part or none."""
        for shard in self.shards:
            shard.make_room()
        self.revision = _new_revision()
        for number, shard in enumerate(self.shards):
            shard.ingest()
            added(number)
        self._record()

    def unstage(self) -> None:
        for shard in self.shards:
            shard.unstage()

    def begin_scan(self) -> Scan:
        """All that is stored at this moment."""
        return [(shard, shard.cursor()) for shard in self.shards]

    def continue_scan(self, scan: Scan) -> tuple[Array, Array] | None:
        """The next piece's keys and rows; None after the last."""
        for shard, cursor in scan:
            keys, rows = shard.scan(cursor, self._piece_rows)
            if len(keys):
                return keys, rows
        return None

    def end_scan(self, scan: Scan) -> None:
        for shard, cursor in scan:
            shard.release(cursor)

    def pieces(self, rows: int) -> Iterator[slice]:
        """Cut bulk work on that many rows into pieces of bounded memory."""
        return (slice(at, at + self._piece_rows) for at in range(0, rows, self._piece_rows))

    def sync(self) -> None:
        """Make all that was written durable, and record how far that is."""
        for shard in () if self.read_only else self.shards:
            shard.sync()
        self._record()

    def reopen(self) -> None:
        """RocksDB refuses every write after one has failed, until it is opened again."""
        if self.damaged:
            # Compaction would meet the same block, and stop the writes again.
            self._options.set_disable_auto_compactions(True)
            self.compacting = False
        for shard in self.shards:
            shard.close()
        # Rows that were evicted since the last flush are in the logs alone, and must not be cut.
        self._open(WriteError, new=False, logs_checked=False)

    def checkpoint(self, folder: Path) -> None:
        write_checkpoint(folder, self.shards, replace(self._description, revision=self.revision))

    def statistics(self) -> str:
        return self._options.get_statistics() or ""

    def close(self) -> None:
        """It does not sync. Closing again does nothing."""
        self._held.close()

    def shard_of(self, keys: Array) -> Array:
        """Part of the format."""
        numbers: Array = mix(keys.astype(np.uint64)) % np.uint64(len(self.shards))
        return numbers

    def _open(self, failure: type[StoreError], *, new: bool, logs_checked: bool) -> None:
        """Opening a shard deletes files, so all are checked before any is opened."""
        self._options.create_if_missing(new)
        set_recovery(self._options, logs_checked=logs_checked)
        for shard, extents in () if new else self._with_extents():
            flushed.check(shard.folder, extents, partial(shard.first_needed_log, failure))
        with ExitStack() as opened:
            for shard in self.shards:
                shard.open(failure)
                opened.callback(shard.close)
            self._record(failure)
            opened.pop_all()

    def _record(self, failure: type[StoreError] = WriteError) -> None:
        if self.read_only:
            return
        try:
            now = replace(
                self._description,
                format=FORMAT,
                revision=None,
                updates=int(self.updates[0]),
                flushed=[flushed.measure(shard.folder, was) for shard, was in self._with_extents()],
            )
            if now != self._description:
                write_description(self.folder, now)
        except OSError as error:
            raise failure(f"cannot write to {self.folder}: {error.strerror}") from error
        self._description = now

    def _record_revision(self) -> None:
        """Once the shards are closed. If it fails, the next opening only picks another name."""
        if not self.read_only:
            with suppress(OSError):
                write_description(self.folder, replace(self._description, revision=self.revision))

    def _with_extents(self) -> Iterator[tuple[Shard, flushed.Flushed]]:
        return zip(self.shards, self._description.flushed or repeat({}), strict=False)

    def _split(self, keys: Array) -> Iterator[tuple[Shard, Array]]:
        """Each shard that owns some of the keys, and their positions."""
        key_shards = self.shard_of(keys)
        for number, shard in enumerate(self.shards):
            positions = np.flatnonzero(key_shards == number)
            if len(positions):
                yield shard, positions


def _new_revision() -> str:
    return secrets.token_hex(8)

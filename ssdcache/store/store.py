"""The store: a folder of shards, read and written in sorted batches.

Replacing its description is the one atomic change. A restore or an import first writes its files
aside, and takes effect when the description names them.
"""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from ssdcache.arrays import Array
from ssdcache.errors import StateError, StoreError, WriteError
from ssdcache.rows.codec import initial_rows
from ssdcache.rows.regions import DEFAULT_REGIONS, Regions
from ssdcache.rows.shape import RowShape
from ssdcache.store import forks
from ssdcache.store.description import (
    FORMAT,
    NAME,
    Description,
    begin_creation,
    checked_description,
    read_description,
    remove_undescribed,
    write_description,
)
from ssdcache.store.drafts import remove_abandoned_draft
from ssdcache.store.files import failing_as
from ssdcache.store.folder import StoreFolder
from ssdcache.store.generation import Generation
from ssdcache.store.options import opens_for_direct_io
from ssdcache.store.scan import Scan
from ssdcache.store.scratch import remove_abandoned
from ssdcache.store.settings import StoreSettings
from ssdcache.store.shard import Shard
from ssdcache.threads import Threads

# A batch get holds a block for each key until it returns, and a tiny one is not worth a thread.
_READ_CHUNK_KEYS = range(16, 1025)
# A limit on the process's memory counts whole stacks, which are usually 8 MiB each.
_READ_STACK_BYTES = 2**20
_PIECE_BYTES = 32 * 2**20

# Keys, sorted and distinct, with their rows as stored elements.
Piece = tuple[Array, Array]


class Store:
    """Keys are given sorted and distinct, and rows as stored elements. One caller at a time."""

    shape: RowShape
    seed: int
    regions: Regions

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
        self.read_only = read_only
        self.keeps_statistics = statistics
        with ExitStack() as held, failing_as(StoreError, f"open {folder}"):
            if not read_only:
                forks.require_own_threads()
                folder.mkdir(parents=True, exist_ok=True)
            self.home = held.enter_context(closing(StoreFolder(folder, shared=read_only)))
            root = self.root = self.home.path
            wanted = Description(
                **asdict(shape), seed=seed, shards=settings.shards, regions=regions
            )
            found = checked_description(root, wanted, required=read_only)
            self._adopt(found or replace(wanted, regions=regions or DEFAULT_REGIONS))
            self._written = found  # None while it is not known what the file holds
            self.revision = self.description.revision or new_revision()
            """A name for the stored rows as they are now. Every write changes it."""
            self.updates = np.array([self.description.updates], np.int64)
            """How many updates the rows have had. Whoever makes one counts it here."""
            any_file = root / NAME if found else begin_creation(root)
            direct_io = settings.direct_io and opens_for_direct_io(any_file)
            self.new_generation = partial(
                Generation,
                root,
                settings=replace(settings, direct_io=direct_io),
                statistics=statistics,
                log=log,
                read_only=read_only,
            )
            self.generation = self.new_generation(self.description)
            held.callback(lambda: self.generation.close())
            if found:
                self._open_existing()
            else:
                self.generation.create()
            if not read_only:
                self._record(StoreError)
                self._tidy()
                remove_abandoned_draft(root)
                remove_abandoned(None)
            self._readers = Threads(settings.read_threads, "ssdcache-read", _READ_STACK_BYTES)
            held.callback(self._readers.stop)
            held.callback(self._close_shards)
            self._held = held.pop_all()

    @property
    def folder(self) -> Path:
        return self.home.location

    @property
    def settings(self) -> StoreSettings:
        return self.generation.settings

    @property
    def can_stop_compacting(self) -> bool:
        """Compaction has met a damaged file, and `reopen` would get past it."""
        return self.generation.compacting and any(each.damaged for each in self.generation.shards)

    @property
    def removed(self) -> bool:
        """Its files were deleted or moved away. Those that RocksDB has open can still be read."""
        shards = self.generation.shards
        return not (self.home.present and all(shard.folder.is_dir() for shard in shards))

    def require_writable(self) -> None:
        if self.read_only:
            raise StateError(f"{self.folder} was opened with read_only=True")

    def initial(self, keys: Array) -> Array:
        """The rows of keys that were never stored."""
        return initial_rows(self.shape, self.seed, keys, self.regions)

    def change_regions(self, regions: Regions) -> None:
        """Like an update, it is durable from the next `sync` on."""
        self.regions = tuple(regions)
        self.revision = new_revision()

    def read(self, keys: Array) -> Iterator[tuple[Array, Array]]:
        """Yield (positions in `keys`, rows) for the keys that are stored, a chunk at a time."""
        even_share = -(-len(keys) // self.settings.read_threads)
        size = min(max(even_share, _READ_CHUNK_KEYS[0]), _READ_CHUNK_KEYS[-1])
        chunks = [
            (shard, positions[start : start + size])
            for shard, positions in self.generation.split(keys)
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
        if len(keys):
            self._require_present()
        for shard, positions in self.generation.split(keys):
            self.revision = new_revision()
            shard.put(keys[positions], rows if len(positions) == len(keys) else rows[positions])

    def load(self, pieces: Iterable[Piece], committed: Callable[[], None] = lambda: None) -> None:
        """Add all the rows or none, in bulk and durably. The pieces' ranges must not overlap.

        `committed` is called once they are sure to be added, by the next opening at the latest.
        """
        shards = self.generation.shards
        self._require_present()
        try:
            for shard in shards:
                shard.unstage()
            for keys, rows in pieces:
                for shard, positions in self.generation.split(keys):
                    shard.stage(keys[positions], rows[positions])
            for shard in shards:
                shard.prepare_to_ingest()
            importing = replace(self.description, regions=self.regions, importing=True)
            self.switch(importing, WriteError)
        except BaseException:
            self._tidy()
            raise
        self.revision = new_revision()
        committed()
        try:
            for shard in shards:
                shard.ingest(WriteError, move=True)
            self._record(WriteError)
        except WriteError as error:
            error.args = (f"{error}. The next flush, or the next opening, finishes the import",)
            raise

    def scan(self) -> Scan:
        return Scan(self.generation.shards, self._piece_rows)

    def pieces(self, rows: int) -> Iterator[slice]:
        """Cut bulk work on that many rows into pieces of bounded memory."""
        return (slice(at, at + self._piece_rows) for at in range(0, rows, self._piece_rows))

    def sync(self) -> None:
        """Make all that was written durable, and record how far that is."""
        if not self.read_only:
            self._require_present()
            for shard in self.generation.shards:
                shard.sync()
            self._record(WriteError)

    def reopen(self) -> None:
        """RocksDB refuses every write after one has failed, until it is opened again."""
        if not self.home.present and self.folder.exists():
            try:
                self.home.replace(self._require_whole_copy)
            except (StoreError, OSError) as error:
                raise WriteError(
                    f"{self.folder} was replaced while it was open: {error}"
                ) from error
        self._require_present()
        if self.can_stop_compacting:
            # Compaction would meet the same block, and stop the writes again.
            self.generation.stop_compacting()
        self.generation.close()
        with failing_as(WriteError, f"open {self.folder}"):
            # Rows that were evicted since the last flush are in the logs alone.
            self.generation.open(self.description, WriteError, cut_logs=False)
        self._record(WriteError)
        self._tidy()

    def verify(self, check: Callable[[], None] = lambda: None) -> None:
        """Read every block, and so check its checksum."""
        for shard in self.generation.shards:
            shard.verify(check)

    def replace_generation(
        self,
        description: Description,
        fill: Callable[[Description], Generation],
        check: Callable[[], None],
    ) -> None:
        """`fill` makes the shards that a description names, and returns them open."""
        # One that failed may remain, for as long as the description may name it.
        numbers = count(self.description.generation + 1)
        later = (replace(description, generation=number) for number in numbers)
        new = next(each for each in later if not each.shard_folder(self.root, 0).exists())
        with ExitStack() as afterwards:
            afterwards.callback(self._tidy)
            unused = fill(new)
            afterwards.callback(lambda: unused.close())
            new = _as_open(new, unused)
            check()
            self.switch(new, StoreError)
            self.generation, unused = unused, self.generation

    def switch(self, description: Description, failure: type[StoreError]) -> None:
        """A write can fail after it has replaced the file, so a failure puts the old one back."""
        with failing_as(failure, f"write to {self.folder}"):
            try:
                self._write(description)
            except OSError:
                with suppress(OSError):
                    self._write(self.description)
                raise
        self._adopt(description)

    def close(self) -> None:
        """It does not sync. Closing again does nothing."""
        self._held.close()

    def _open_existing(self) -> None:
        try:
            self.generation.open(self.description, StoreError, cut_logs=True)
        except StoreError as error:
            if not self.read_only:
                error.args = (f"{error}. If it is damaged, restore a checkpoint to a new folder",)
            raise

    def _require_present(self) -> None:
        if self.removed:
            raise WriteError(
                f"{self.folder} was removed while it was open, or moved where it cannot be "
                "followed. Put it back, or a symbolic link to it, and flush again; or checkpoint() "
                "its rows to a new folder; or abandon() them"
            )

    def _require_whole_copy(self, folder: Path) -> None:
        """Of this store, as moving it to another file system makes one."""
        found = read_description(folder, required=True)
        if found is None or found != (self._written or found):
            raise StoreError(f"{folder} is another store")
        with closing(Generation(folder, found, self.settings, read_only=True)) as copy:
            copy.open(found, StoreError, cut_logs=False)
            pairs = zip(copy.shards, self.generation.shards, strict=True)
            if any(theirs.writes < ours.writes for theirs, ours in pairs):
                raise StoreError(f"{folder} lacks rows that were written while it was copied")

    def _adopt(self, description: Description) -> None:
        self.description = description
        self.regions = description.regions
        self.shape, self.seed = description.shape, description.seed
        self._piece_rows = max(_PIECE_BYTES // max(self.shape.row_bytes, 128), 1)

    def _record(self, failure: type[StoreError]) -> None:
        with failing_as(failure, f"write to {self.folder}"):
            now = _as_open(self.description, self.generation)
            now = replace(now, updates=int(self.updates[0]), regions=self.regions)
            if now != self._written:
                self._write(now)
        self.description = now

    def _write(self, description: Description) -> None:
        self._written = None
        write_description(self.root, description)
        self._written = description

    def _tidy(self) -> None:
        """After a failed write the file may name either generation, so neither can go yet."""
        if self._written:
            remove_undescribed(self.root, self._written)

    def _close_shards(self) -> None:
        """Then record the revision. If that fails, the next opening only picks another."""
        self.generation.close()
        if not (self.read_only or self.removed):
            with suppress(OSError):
                self._write(replace(self.description, revision=self.revision))
                self._tidy()


def _as_open(description: Description, generation: Generation) -> Description:
    return replace(
        description,
        format=FORMAT,
        revision=None,
        importing=False,
        is_checkpoint=False,
        flushed=generation.measure(description.flushed),
    )


def new_revision() -> str:
    return secrets.token_hex(8)

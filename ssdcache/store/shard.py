"""One RocksDB database of rows. Keys are big-endian, so that byte order is numeric order."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import rocksdict

from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.errors import StateError, StoreError, WriteError
from ssdcache.rows.shape import RowShape
from ssdcache.store import forks
from ssdcache.store.links import Links

# rocksdict holds the GIL while it writes, so batches are kept to about a millisecond.
_BATCH_BYTES = 2**19
_STALL_SECONDS = 0.001


class Shard:
    """Keys are given sorted and distinct. `get` may run on several threads at once."""

    def __init__(
        self,
        folder: Path,
        shape: RowShape,
        options: rocksdict.Options,
        reading: rocksdict.ReadOptions,
        writing: Any,
    ) -> None:
        """Without options for `writing`, it is read-only."""
        self.stall_ms = 0.0
        self.damaged = False  # compaction has met a damaged file, and so stopped all writes
        self.folder = folder
        self._shape = shape
        self._options = options
        self._writing = writing
        self._reading = reading
        self._db: Any = None
        self._links: Links | None = None
        self._cursors: set[Cursor] = set()
        self._staged: list[Path] = []

    def first_needed_log(self, failure: type[StoreError]) -> int:
        """By the MANIFEST, the logs before this one are in table files.

        This opens the shard without deleting anything, so it also finds lost table files in time.
        """
        with self._translating("open", failure):
            db = self._connect(rocksdict.AccessType.read_only(False))
            return int(db.property_int_value("rocksdb.min-log-number-to-keep"))

    def open(self, failure: type[StoreError]) -> None:
        with self._translating("open", failure):
            access = rocksdict.AccessType
            self._db = self._connect(
                access.read_only(False) if self._writing is None else access.read_write()
            )
        forks.opened(self._db)
        self._db.set_read_options(self._reading)

    def get(self, keys: Array) -> tuple[Array, Array]:
        """Which of the keys are stored, and the rows of those."""
        with self._translating("read"):
            values = self._db.get(_as_bytes(keys.astype(">i8")), b"")
        return self._decode(values)

    def put(self, keys: Array, rows: Array) -> None:
        step = max(_BATCH_BYTES // self._shape.row_bytes, 1)
        with self._translating("write", WriteError):
            for start in range(0, len(keys), step):
                part = slice(start, start + step)
                self._put_batch(_as_bytes(keys[part].astype(">i8")), _as_bytes(rows[part]))

    def stage(self, keys: Array, rows: Array) -> None:
        """Write rows as a table file, to be ingested. Its keys must follow those staged before."""
        self._staged.append(self.folder / f"import-{len(self._staged)}.tmp")
        with self._translating("load rows into", WriteError):
            writer = rocksdict.SstFileWriter(self._options)
            writer.open(str(self._staged[-1]))
            deque(map(writer.__setitem__, _as_bytes(keys.astype(">i8")), _as_bytes(rows)), 0)
            writer.finish()

    def make_room(self) -> None:
        """Do now the writing that `ingest` might do, so that a full disk stops no shard midway."""
        if self._staged:
            with self._translating("load rows into", WriteError):
                self._db.flush()

    def ingest(self) -> None:
        """Add all that is staged, or none of it."""
        moving = rocksdict.IngestExternalFileOptions()
        moving.set_move_files(True)
        if self._staged:
            with self._translating("load rows into", WriteError):
                self._db.ingest_external_file(list(map(str, self._staged)), moving)
            self.unstage()

    def unstage(self) -> None:
        """A leftover may be a second name of a file that was ingested: never write through it."""
        self._staged.clear()
        with self._translating("load rows into", WriteError):
            for leftover in self.folder.glob("import*.tmp"):
                leftover.unlink()

    def cursor(self) -> "Cursor":
        """It sees the rows as they are now, whatever is written later."""
        with self._translating("read"):
            cursor = Cursor(self._db.iter())
        self._cursors.add(cursor)
        return cursor

    def scan(self, cursor: "Cursor", limit: int) -> tuple[Array, Array]:
        """The cursor's next keys, up to `limit`, and their rows."""
        if cursor not in self._cursors:
            raise StateError("the store was reopened during the export; start it again")
        with self._translating("read"):
            keys, values = cursor.take(limit)
        return np.frombuffer(b"".join(keys), ">i8").astype(np.int64), self._decode(values)[1]

    def release(self, cursor: "Cursor") -> None:
        if cursor in self._cursors:
            self._cursors.remove(cursor)
            cursor.close()

    def sync(self) -> None:
        with self._translating("flush", WriteError):
            if self._writing.disable_wal:
                self._db.flush()
            else:
                self._db.flush_wal(True)

    def checkpoint(self, folder: Path) -> None:
        with self._translating("checkpoint"):
            rocksdict.Checkpoint(self._db).create_checkpoint(str(folder))

    def gauge(self, name: str) -> int:
        return int(self._db.property_int_value(f"rocksdb.{name}") or 0)

    def close(self) -> None:
        """What was synced is safe even if this fails to turn the log into a table file."""
        for cursor in list(self._cursors):
            self.release(cursor)
        db, self._db = self._db, None
        if db is not None:
            forks.closed(db)
            with suppress(Exception):
                db.close()
        links, self._links = self._links, None
        if links:
            links.remove()

    def _connect(self, access: rocksdict.AccessType) -> Any:
        if self._writing is None:
            self._links = self._links or Links(self.folder)
        folder = (self._links or self).folder
        # Without `column_families`, an existing database ignores most of the options.
        return rocksdict.Rdict(str(folder), self._options, {"default": self._options}, access)

    def _put_batch(self, keys: list[bytes], values: list[bytes]) -> None:
        while True:
            started = now_ms()
            # A batch is consumed even by a write that fails.
            batch = rocksdict.WriteBatch(raw_mode=True)
            deque(map(batch.put, keys, values), 0)
            try:
                self._db.write(batch, self._writing)
                return
            except Exception as error:
                if "Write stall" not in str(error):
                    raise
            time.sleep(_STALL_SECONDS)
            self.stall_ms += now_ms() - started

    def _decode(self, values: list[bytes]) -> tuple[Array, Array]:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        found = lengths > 0
        if (lengths[found] != self._shape.row_bytes).any():
            raise StoreError(f"{self.folder} holds a row that is not {self._shape.row_bytes} bytes")
        rows = np.frombuffer(b"".join(values), self._shape.element)
        return found, rows.reshape(-1, self._shape.width)

    @contextmanager
    def _translating(self, action: str, failure: type[StoreError] = StoreError) -> Iterator[None]:
        """rocksdict raises every error as a bare `Exception`."""
        try:
            yield
        except Exception as error:
            locked = "lock hold by" in str(error) or "While lock file" in str(error)
            cause = "it is already open, in this process or another" if locked else str(error)
            if self._links:
                cause = cause.replace(str(self._links.folder), str(self.folder))
            self.damaged |= failure is WriteError and "Corruption" in str(error)
            raise failure(f"cannot {action} {self.folder}: {cause}") from error


class Cursor:
    """The only holder of RocksDB's iterator, which would keep a closed database locked."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        forks.opened(iterator)
        iterator.seek_to_first()

    def take(self, limit: int) -> tuple[list[bytes], list[bytes]]:
        keys: list[bytes] = []
        values: list[bytes] = []
        while self._iterator.valid() and len(keys) < limit:
            keys.append(self._iterator.key())
            values.append(self._iterator.value())
            self._iterator.next()
        # A corrupt block ends the scan as if it were the last; only this tells them apart.
        self._iterator.status()
        return keys, values

    def close(self) -> None:
        forks.closed(self._iterator)
        del self._iterator


def _as_bytes(array: Array) -> list[bytes]:
    """One `bytes` for each item of a contiguous array. The `S` types would drop trailing zeros."""
    items: list[bytes] = array.reshape(-1).view(f"V{array.nbytes // len(array)}").tolist()
    return items

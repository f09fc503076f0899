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
from ssdcache.errors import StoreError, WriteError
from ssdcache.rows.shape import RowShape
from ssdcache.store import forks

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
        self.stall_ms = 0.0
        self._folder = folder
        self._shape = shape
        self._options = options
        self._writing = writing
        self._reading = reading
        self._db: Any = None
        self._open(StoreError)

    def reopen(self) -> None:
        """RocksDB refuses every write after one has failed, until it is opened again."""
        with suppress(StoreError):
            self.close()
        self._options.create_if_missing(False)
        self._open(WriteError)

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

    def ingest(self, keys: Array, rows: Array) -> None:
        """Add rows as one table file, whole or not at all. A rerun overwrites a half-built one."""
        file = self._folder / "import.tmp"
        moving = rocksdict.IngestExternalFileOptions()
        moving.set_move_files(True)
        with self._translating("load rows into", WriteError):
            # A leftover may be a second name of a file that was ingested: never write through it.
            file.unlink(missing_ok=True)
            writer = rocksdict.SstFileWriter(self._options)
            writer.open(str(file))
            deque(map(writer.__setitem__, _as_bytes(keys.astype(">i8")), _as_bytes(rows)), 0)
            writer.finish()
            self._db.ingest_external_file([str(file)], moving)

    def scan(self, first_key: int, limit: int) -> tuple[Array, Array]:
        """Up to `limit` keys from `first_key` on, and their rows."""
        keys: list[bytes] = []
        values: list[bytes] = []
        with self._translating("read"):
            cursor = self._db.iter()
            try:
                cursor.seek(first_key.to_bytes(8, "big"))
                while cursor.valid() and len(keys) < limit:
                    keys.append(cursor.key())
                    values.append(cursor.value())
                    cursor.next()
                # A corrupt block ends the scan as if it were the last; only this tells them apart.
                cursor.status()
            finally:
                # A live cursor, even in a traceback, would keep the database locked after closing.
                del cursor
        return np.frombuffer(b"".join(keys), ">i8").astype(np.int64), self._decode(values)[1]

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
        db, self._db = self._db, None
        if db is not None:
            with self._translating("close"):
                forks.closed(db)
                db.close()

    def _open(self, failure: type[StoreError]) -> None:
        with self._translating("open", failure):
            # Without `column_families`, an existing database ignores most of the options.
            self._db = rocksdict.Rdict(str(self._folder), self._options, {"default": self._options})
        forks.opened(self._db)
        self._db.set_read_options(self._reading)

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
            raise StoreError(
                f"{self._folder} holds a row that is not {self._shape.row_bytes} bytes"
            )
        rows = np.frombuffer(b"".join(values), self._shape.element)
        return found, rows.reshape(-1, self._shape.width)

    @contextmanager
    def _translating(self, action: str, failure: type[StoreError] = StoreError) -> Iterator[None]:
        """rocksdict raises every error as a bare `Exception`."""
        try:
            yield
        except Exception as error:
            locked = "lock hold by" in str(error) or "While lock file" in str(error)
            cause = "it is already open, in this process or another" if locked else error
            raise failure(f"cannot {action} {self._folder}: {cause}") from error


def _as_bytes(array: Array) -> list[bytes]:
    """One `bytes` for each item of a contiguous array. The `S` types would drop trailing zeros."""
    items: list[bytes] = array.reshape(-1).view(f"V{array.nbytes // len(array)}").tolist()
    return items

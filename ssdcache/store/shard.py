"""One RocksDB database of rows. Keys are big-endian, so that byte order is numeric order."""

import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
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
from ssdcache.store.files import (
    LOGS,
    METADATA,
    STAGED,
    link_or_copy,
    make_folder_like,
    matching,
    sync_path,
    with_real_paths,
)
from ssdcache.store.options import verifying_options

# rocksdict holds the GIL while it writes, so batches are kept to about a millisecond.
_BATCH_BYTES = 2**19
_STALL_SECONDS = 0.001
_VERIFIED_BYTES = 2**23
_MISSING_TABLE = re.compile(r"/(\d+\.sst): No such file")
# Between attempts at a checkpoint, while a compaction ends.
_CHECKPOINT_PAUSES_SECONDS = [0.005 * 2**attempt for attempt in range(10)]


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
        self.damaged = False  # compaction has met a damaged file, and so stopped all writes
        self.folder = folder
        self.stand_in: Path | None = None  # a copy that a reader opens in the folder's place
        self._shape = shape
        self._options = options
        self._writing = writing
        self._reading = reading
        self._db: Any = None
        self._cursors: set[Cursor] = set()
        self._staged = self._writes = 0

    def first_needed_log(self, failure: type[StoreError]) -> int:
        """By the MANIFEST, the logs before this one are in table files.

        This opens the shard without deleting anything, so it also finds lost table files in time.
        """
        with self._translating("open", failure):
            db = self._connect(self.stand_in or self.folder, writable=False)
            return int(db.property_int_value("rocksdb.min-log-number-to-keep"))

    def restore_ingested(self, failure: type[StoreError]) -> None:
        """If RocksDB cannot sync the MANIFEST's record of an ingested file, it deletes the file.

        The record may be there all the same. The file is the first that is still staged.
        """
        folder = self.stand_in or self.folder
        try:
            self._connect(folder, writable=False)
        except Exception as error:
            missing, staged = _MISSING_TABLE.search(str(error)), matching(folder, STAGED)
            if missing and staged:
                with self._translating("open", failure):
                    self._put_back(staged[0], folder / missing[1])

    def open(self, failure: type[StoreError], writable: bool) -> None:
        with self._translating("open", failure):
            self._db = self._connect(self.stand_in or self.folder, writable)
        forks.opened(self._db)
        self._db.set_read_options(self._reading)

    def get(self, keys: Array) -> tuple[Array, Array]:
        """Which of the keys are stored, and the rows of those."""
        with self._translating("read"):
            values = self._db.get(_as_bytes(keys.astype(">i8")), b"")
        return self._decode(values)

    def put(self, keys: Array, rows: Array) -> None:
        with self._translating("write", WriteError):
            for batch in self._batches(keys, rows):
                self._put_batch(*batch)

    def stage(self, keys: Array, rows: Array) -> None:
        """Write rows as a table file, to be ingested."""
        self._staged += 1
        with self._translating("load rows into", WriteError):
            writer = rocksdict.SstFileWriter(self._options)
            writer.open(str(self.folder / STAGED.replace("*", f"-{self._staged}")))
            for batch in self._batches(keys, rows):
                deque(map(writer.__setitem__, *batch), 0)
            writer.finish()

    def prepare_to_ingest(self) -> None:
        """Make what is staged durable, and do now the writing that `ingest` might do."""
        if self._staged:
            with self._translating("load rows into", WriteError):
                sync_path(self.folder)
                self._db.flush()

    def ingest(self, failure: type[StoreError], *, move: bool) -> None:
        """Add what is staged, and unstage it. Until the next write, it is harmless to repeat."""
        with self._translating("load rows into", failure):
            # One at a time, since rocksdict holds the GIL while it copies.
            for file in matching(self.stand_in or self.folder, STAGED):
                try:
                    self._ingest(file, move)
                except Exception:  # moving takes a hard link, which may be refused with any error
                    self._ingest(file, move := False)
                file.unlink(missing_ok=True)

    def unstage(self) -> None:
        """A leftover may be a second name of a file that was ingested: never write through it."""
        self._staged = 0
        with self._translating("load rows into", WriteError):
            for leftover in matching(self.folder, STAGED):
                leftover.unlink()

    def cursor(self, *options: Any) -> "Cursor":
        """It sees the rows as they are now, whatever is written later."""
        if self._db is None:
            raise StoreError(f"cannot read {self.folder.resolve()}: it could not be reopened")
        with self._translating("read"):
            cursor = Cursor(self._db.iter(*options))
        self._cursors.add(cursor)
        return cursor

    def scan(self, cursor: "Cursor", limit: int) -> tuple[Array, Array]:
        """The cursor's next keys, up to `limit`, and their rows."""
        if cursor not in self._cursors:
            raise StateError("the store was reopened or restored during the export; start it again")
        with self._translating("read"):
            keys, values = cursor.take(limit)
        return np.frombuffer(b"".join(keys), ">i8").astype(np.int64), self._decode(values)[1]

    def release(self, cursor: "Cursor") -> None:
        if cursor in self._cursors:
            self._cursors.remove(cursor)
            cursor.close()

    def verify(self, check: Callable[[], None]) -> None:
        cursor = self.cursor(verifying_options())
        try:
            more = True
            while more:
                check()
                with self._translating("read"):
                    more = cursor.skip(_VERIFIED_BYTES // max(self._shape.row_bytes, 128))
        finally:
            self.release(cursor)

    def sync(self) -> None:
        with self._translating("flush", WriteError):
            # Whoever clears out a machine's log files takes RocksDB's too.
            if self._writing.disable_wal or not matching(self.folder, LOGS):
                self._db.flush()
            else:
                self._db.flush_wal(True)

    def checkpoint(self, folder: Path) -> None:
        """RocksDB's own checkpoints hold the GIL, and fail if hard links are forbidden."""
        with self._translating("flush", WriteError):
            self._db.flush()
        make_folder_like(self.folder, folder)
        with self._translating("checkpoint"):
            for pause_seconds in _CHECKPOINT_PAUSES_SECONDS:
                try:
                    return self._copy_live_files(folder)
                except Exception as error:
                    if "No such file" not in str(error):
                        raise
                time.sleep(pause_seconds)
            self._copy_live_files(folder)

    @property
    def writes(self) -> int:
        """Over its whole life, and so the same in a copy that has them all."""
        return self._writes if self._db is None else int(self._db.latest_sequence_number())

    def gauge(self, name: str) -> int:
        return int(self._db.property_int_value(f"rocksdb.{name}") or 0)

    def close(self) -> None:
        """What was synced is safe even if this fails to turn the log into a table file."""
        for cursor in list(self._cursors):
            self.release(cursor)
        db, self._writes, self._db = self._db, self.writes, None
        if db is not None:
            forks.closed(db)
            with suppress(Exception):
                db.close()

    def _connect(self, folder: Path, writable: bool) -> Any:
        kinds = rocksdict.AccessType
        access = kinds.read_write() if writable else kinds.read_only(False)
        # Without `column_families`, an existing database ignores most of the options.
        return rocksdict.Rdict(str(folder), self._options, {"default": self._options}, access)

    def _copy_live_files(self, folder: Path) -> None:
        """It finds a file missing if a compaction ended between listing them and the MANIFEST."""
        cursor = self.cursor()  # which keeps compaction from deleting the files
        try:
            tables = {Path(table["name"]).name for table in self._db.live_files()}
            for earlier in list(folder.iterdir()):
                if earlier.name not in tables:
                    earlier.unlink()
            for file in matching(self.folder, *METADATA):
                shutil.copyfile(file, folder / file.name)
            for name in tables:
                if not (folder / name).exists():
                    link_or_copy(self.folder / name, folder / name)
        finally:
            self.release(cursor)
        self._connect(folder, writable=False)

    def _put_back(self, file: Path, name: Path) -> None:
        draft = name.with_suffix(".draft")
        draft.unlink(missing_ok=True)
        link_or_copy(file, draft)
        sync_path(draft)
        draft.rename(name)
        try:
            self._connect(name.parent, writable=False)
        except Exception as error:
            if "Corruption" in str(error):  # RocksDB knows a file's ID, so another one is missing
                name.unlink()
        sync_path(name.parent)

    def _ingest(self, file: Path, move: bool) -> None:
        options = rocksdict.IngestExternalFileOptions()
        options.set_move_files(move)
        self._db.ingest_external_file([str(file)], options)

    def _batches(self, keys: Array, rows: Array) -> Iterator[tuple[list[bytes], list[bytes]]]:
        size = max(_BATCH_BYTES // self._shape.row_bytes, 1)
        for start in range(0, len(keys), size):
            part = slice(start, start + size)
            yield _as_bytes(keys[part].astype(">i8")), _as_bytes(rows[part])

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
            if self.stand_in:
                cause = cause.replace(str(self.stand_in), str(self.folder))
            self.damaged |= failure is WriteError and "Corruption" in str(error)
            raise failure(with_real_paths(f"cannot {action} {self.folder}: {cause}")) from error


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

    def skip(self, limit: int) -> bool:
        """Returns whether there are more rows."""
        for _ in range(limit):
            if not self._iterator.valid():
                self._iterator.status()
                return False
            self._iterator.next()
        return True

    def close(self) -> None:
        forks.closed(self._iterator)
        del self._iterator


def _as_bytes(array: Array) -> list[bytes]:
    """One `bytes` for each item of a contiguous array. The `S` types would drop trailing zeros."""
    items: list[bytes] = array.reshape(-1).view(f"V{array.nbytes // len(array)}").tolist()
    return items

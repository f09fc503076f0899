"""Records a training loop's batches as a trace. docs/formats.md describes the file."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ssdcache import models
from ssdcache.arrays import Array
from ssdcache.batches import Recorded, copy_batch, describe_tables
from ssdcache.checks import finite_number, one_of, whole_number
from ssdcache.clock import now_ms
from ssdcache.errors import Error, InputError, StateError
from ssdcache.rows.optimizers import OPTIMIZERS
from ssdcache.rows.shape import SHARDINGS

FORMAT = 1
METADATA_KEY = b"ssdcache-recording"
SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "step_time_ms": pa.float64(),
        "samples": pa.int64(),
        "feature": pa.string(),
        "ids": pa.large_list(pa.int64()),
        "crc32": pa.uint32(),
    }
)


class TraceRecorder:
    """Writes `folder/rank-N.arrows`. Every command takes the folder as a trace.

    Given a TorchRec `model`, it finds the tables, their optimizer, the rank and the world size.
    Or give `tables`, TorchRec's configs, and an `optimizer`. Or give `heights` and `dims`, by
    feature. All become the trace's defaults, as does the job's `sharding`. `features` names the
    tables of batches that do not name their own.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        model: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_host: int | None = None,
        optimizer: str | None = None,
        sharding: str | None = None,
        features: Sequence[str] | None = None,
        heights: Mapping[str, int] | None = None,
        dims: Mapping[str, int] | None = None,
        tables: Iterable[Any] | None = None,
    ) -> None:
        own_rank, own_size = 0, 1
        if model is not None:
            tables = tables or models.table_configs(model)
            optimizer = optimizer or models.optimizer_of(model)
            own_rank, own_size = models.rank_and_world_size()
        described = describe_tables(tables or ())
        if described and (heights or dims):
            raise InputError("`tables` has the heights and dims; give it, or those two")
        rank = own_rank if rank is None else rank
        world_size = whole_number("world_size", own_size if world_size is None else world_size, 1)
        if ranks_per_host is None and (local := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
            ranks_per_host = int(local)  # as torchrun sets it
        description: dict[str, Any] = {
            "format": FORMAT,
            "rank": whole_number("rank", rank, 0, world_size - 1),
            "world_size": world_size,
            "ranks_per_host": None
            if ranks_per_host is None
            else whole_number("ranks_per_host", ranks_per_host, 1),
            "optimizer": optimizer and one_of("optimizer", optimizer, OPTIMIZERS),
            "sharding": sharding and one_of("sharding", sharding, SHARDINGS),
            "heights": {
                str(k): whole_number(f"height of {k}", v, 1) for k, v in (heights or {}).items()
            },
            "dims": {str(k): whole_number(f"dim of {k}", v, 1) for k, v in (dims or {}).items()},
        }
        if described:
            description["tables"] = [table._asdict() for table in described]
        of_tables = dict.fromkeys(name for table in described for name in table.features)
        self._features = [str(name) for name in features or heights or of_tables]
        self._path = Path(folder) / f"rank-{rank}.arrows"
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(exist_ok=False)
        except OSError as error:
            raise InputError(f"cannot create {self._path}: {error.strerror}") from error
        # Unbuffered, so that a step which was written survives the job's death.
        self._sink = pa.OSFile(str(self._path), "wb")
        self._writer = pa.ipc.new_stream(
            self._sink, SCHEMA.with_metadata({METADATA_KEY: json.dumps(description)})
        )
        self._failure: OSError | None = None
        self._last_step = -1
        self._last_ms: float | None = None

    def record(
        self,
        batch: Any,
        offsets: Any = None,
        *,
        step: int | None = None,
        step_time_ms: float | None = None,
    ) -> None:
        """Write one batch. Once this returns, the step survives the job's death.

        It is a KeyedJaggedTensor or anything with its methods, a dict with an array for each
        feature, an array of (samples, tables), or FBGEMM's indices with their `offsets`.
        `step` defaults to the next, and `step_time_ms` to the time since the last call.
        """
        if self._sink.closed:
            raise StateError("the recorder is closed")
        self._raise_failure()
        called_ms = now_ms()
        step = (
            self._last_step + 1 if step is None else whole_number("step", step, self._last_step + 1)
        )
        if step_time_ms is not None:
            step_time_ms = finite_number("step_time_ms", step_time_ms)
        elif self._last_ms is not None:
            step_time_ms = (called_ms - self._last_ms) / (step - self._last_step)
        recorded = copy_batch(batch, offsets, self._features)
        self._last_step, self._last_ms = step, called_ms
        try:
            self._writer.write(_record_batch(step, step_time_ms, recorded))
        except OSError as error:
            # Half a step may be in the file, and only at its end is that harmless.
            self._failure = error
            self._raise_failure()

    def close(self) -> None:
        """Mark the recording as finished. Closing again does nothing."""
        if not self._sink.closed:
            with self._sink:
                self._raise_failure()
                self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _raise_failure(self) -> None:
        if self._failure:
            raise Error(f"cannot write {self._path}: {self._failure}") from self._failure


def _record_batch(step: int, step_time_ms: float | None, batch: Recorded) -> Any:
    """Built from buffers: Arrow's conversions of lists and arrays would import pandas."""
    rows = len(batch.features)
    names = [name.encode() for name in batch.features]
    name_bounds = np.cumsum([0, *map(len, names)], dtype=np.int32)
    name_buffers = [None, pa.py_buffer(name_bounds), pa.py_buffer(b"".join(names))]
    checksums = [zlib.crc32(part.data) for part in np.split(batch.ids, batch.bounds[1:-1])]
    columns = [
        as_arrow(np.full(rows, step, np.int64)),
        pa.nulls(rows, pa.float64())
        if step_time_ms is None
        else as_arrow(np.full(rows, step_time_ms)),
        as_arrow(np.full(rows, batch.samples, np.int64)),
        pa.Array.from_buffers(pa.string(), rows, name_buffers),
        pa.LargeListArray.from_arrays(as_arrow(batch.bounds), as_arrow(batch.ids)),
        as_arrow(np.array(checksums, np.uint32)),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=SCHEMA)


def as_arrow(numbers: Array) -> Any:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(numbers))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)

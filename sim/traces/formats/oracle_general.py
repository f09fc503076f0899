"""libCacheSim's oracleGeneral: a packed 24-byte record for each request."""

from collections.abc import Generator
from pathlib import Path

import numpy as np

from sim.options import ReadOptions
from sim.support.files import writing
from sim.support.scratch import scratch_zeros
from sim.traces.formats.files import open_bytes
from sim.traces.formats.sheet import Batch, Sheet, guess_warning
from sim.traces.formats.unread import bare_ids_advice
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import kernel

_RECORD = np.dtype([("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
_BATCH_RECORDS = 2**18
_BUFFER_RECORDS = 2**14


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    names = ["time", "id"]
    with open_bytes(path) as start:
        advice = bare_ids_advice(path, start.read(512))

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        # Through a buffer that the processor's cache holds, as only a third of a record is the ID.
        buffer = np.empty(_BUFFER_RECORDS, _RECORD)
        with open_bytes(path) as file:
            while True:
                columns, count = np.empty((len(positions), _BATCH_RECORDS), np.uint64), 0
                while size := file.readinto(buffer[: _BATCH_RECORDS - count].data):  # type: ignore[attr-defined]
                    if size % _RECORD.itemsize:
                        raise InputError(f"it ends within a 24-byte oracleGeneral record. {advice}")
                    records = buffer[: size // _RECORD.itemsize]
                    if not records["size"].min():  # libCacheSim skips those
                        records = records[records["size"] > 0]
                    for column, position in zip(columns, positions, strict=True):
                        column[count : count + len(records)] = records[names[position]]
                    count += len(records)
                if not count:
                    return
                yield Batch(count, list(columns[:, :count]))

    sheet = Sheet(names=names, read=read, not_ids={"time": "times"}, all_ids=True)
    sheet.notes.append("without any records of size 0")
    if not (options.format or "oracle" in path.name.lower()):
        guess = f"That it holds libCacheSim's records is a guess from its name. {advice}"
        sheet.warnings.append(guess_warning(guess, {"--format oracle-general": "if it is right"}))
    return sheet


def save_oracle_general(trace: Trace, path: Path) -> None:
    """Each step's distinct rows, by key, with the step as their time and a size of 1."""
    trace.require_whole("oracle-general, which cannot mark a sample,")
    next_requests = scratch_zeros(len(trace.rows), np.int64)
    _find_next_requests(trace.rows, np.full(trace.distinct_rows, -1), next_requests)
    with writing(path) as draft, draft.open("wb") as file:
        for start in range(0, len(trace.rows), _BATCH_RECORDS):
            positions = np.arange(start, min(start + _BATCH_RECORDS, len(trace.rows)))
            records = np.empty(len(positions), _RECORD)
            records["time"] = np.searchsorted(trace.starts, positions, side="right") - 1
            records["id"] = trace.keys[trace.rows[positions]]
            records["size"] = 1
            records["next"] = next_requests[positions]
            file.write(records.data)


@kernel
def _find_next_requests(rows: Array, upcoming: Array, next_requests: Array) -> None:
    """Requests are numbered from 1."""
    for at in range(len(rows) - 1, -1, -1):
        next_requests[at] = upcoming[rows[at]]
        upcoming[rows[at]] = at + 1

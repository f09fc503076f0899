"""`--steps-out`: a row for each run and step."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sim.results.runs import Run
from sim.support.files import writing
from ssdcache.arrays import Array
from ssdcache.errors import InputError

_PIECE_ROWS = 2**14
_Pieces = Iterator[dict[str, Array]]


def steps_writer(path: Path) -> Callable[[Sequence[Run]], None]:
    """Asked for before the run, so that an unknown file type is refused then."""
    writers = {".csv": _write_csv, ".jsonl": _write_jsonl, ".parquet": _write_parquet}
    if path.suffix.lower() not in writers:
        raise InputError(f"--steps-out {path} must end in one of {', '.join(writers)}")

    def write(runs: Sequence[Run]) -> None:
        with writing(path) as draft:
            writers[path.suffix.lower()](_pieces(runs), draft)

    return write


def _pieces(runs: Sequence[Run]) -> _Pieces:
    """All have the same columns, of the same types. What a run lacks is masked."""
    kinds: dict[str, Any] = {}
    for run in runs:
        for name in run.steps.dtype.names or ():
            kinds[name] = np.result_type(kinds.get(name, np.int64), run.steps.dtype[name])
    for number, run in enumerate(runs):
        for start in range(0, len(run.steps), _PIECE_ROWS):
            steps = run.steps[start : start + _PIECE_ROWS]
            own, length = steps.dtype.names or (), len(steps)
            yield {"run": np.full(length, number)} | {
                name: steps[name].astype(kind)
                if name in own
                else np.ma.MaskedArray(np.zeros(length, kind), True)
                for name, kind in kinds.items()
            }


def _rows(piece: dict[str, Array]) -> Iterator[tuple[Any, ...]]:
    columns = (
        [None if value != value else value for value in column.tolist()]
        for column in piece.values()
    )
    return zip(*columns, strict=True)


def _write_csv(pieces: _Pieces, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        for number, piece in enumerate(pieces):
            writer.writerows([] if number else [list(piece)])
            writer.writerows(_rows(piece))


def _write_jsonl(pieces: _Pieces, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for piece in pieces:
            file.writelines(
                json.dumps(dict(zip(piece, row, strict=True))) + "\n" for row in _rows(piece)
            )


def _write_parquet(pieces: _Pieces, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = (
        pa.table({name: pa.array(column, from_pandas=True) for name, column in piece.items()})
        for piece in pieces
    )
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)

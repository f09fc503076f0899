"""Raw Criteo: no header, and tabs between a label, 13 integers and 26 hexadecimal IDs."""

import re
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from sim.options import ReadOptions
from sim.traces.formats.files import open_bytes
from sim.traces.formats.sheet import Batch, Sheet
from sim.traces.formats.text.lines import MAX_LINE_BYTES, head_lines
from sim.traces.formats.text.streaming import known_sheet
from ssdcache.errors import InputError

_DENSE = [f"I{number}" for number in range(1, 14)]
_SPARSE = [f"C{number}" for number in range(1, 27)]
_INTEGER = re.compile(r"(-?\d{1,12}(\.0)?)?")
_ID = re.compile(r"([0-9a-fA-F]{8})?")
# Each piece makes a pass over every table, so larger ones find more of a table still cached.
_PIECE_BYTES = 2**23


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    if sheet := recognise(path, head_lines(path, options.encoding), options):
        return sheet
    raise InputError("it is not raw Criteo: a label, 13 integers and 26 hexadecimal IDs a line")


def recognise(path: Path, head: list[str], options: ReadOptions) -> Sheet | None:
    """Kaggle's test file has no label, and tools that strip lines drop the last, empty IDs."""
    shape = _shape(head, options)
    if shape is None:
        return None
    delimiter, labelled = shape
    not_ids = _not_ids(labelled)
    names = [*not_ids, *_SPARSE]
    sheet = known_sheet(path, options, "raw Criteo", delimiter, names, not_ids, len(not_ids))
    if delimiter.isascii() and options.encoding in (None, "utf-8"):
        sheet.read = partial(_read, path, delimiter, names, sheet.read)
    return sheet


def _read(
    path: Path,
    delimiter: str,
    names: list[str],
    read_any: Callable[[list[int]], Generator[Batch, None, None]],
    positions: list[int],
) -> Generator[Batch, None, None]:
    """pyarrow is faster than DuckDB, but takes only full rows.

    From the first piece with anything else, `read_any` goes on, or says what is wrong.
    """
    options = (
        pyarrow.csv.ReadOptions(column_names=names),
        pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=False),
        pyarrow.csv.ConvertOptions(
            include_columns=[names[position] for position in positions],
            column_types=dict.fromkeys(names, pa.string()),
            check_utf8=False,
        ),
    )
    done, empty_row = 0, delimiter.encode() * (len(names) - 1)
    with open_bytes(path) as file, suppress(pa.ArrowInvalid):
        while piece := file.read(_PIECE_BYTES) + (rest := file.readline(MAX_LINE_BYTES)):
            plain = piece.isascii() and b'"' not in piece and empty_row not in piece
            if not plain or len(rest) == MAX_LINE_BYTES:
                break
            table = pyarrow.csv.read_csv(pa.py_buffer(piece), *options)
            done += len(table)
            yield Batch(len(table), [column.combine_chunks() for column in table.columns])
        else:
            return
    with closing(read_any(positions)) as batches:
        for samples, columns in batches:
            skipped = min(done, samples)
            done -= skipped
            yield Batch(samples - skipped, [column[skipped:] for column in columns])


def name_columns(sheet: Sheet, rows: list[list[str]]) -> None:
    """For Criteo that was saved again, with quotes, a title or some odd cells."""
    width = len(sheet.names) - (not any(row[-1] for row in rows) and len(sheet.names) > 40)
    dense = width - len(_SPARSE)
    if dense not in (len(_DENSE), len(_DENSE) + 1):
        return
    alike = sum(
        all(map(_INTEGER.fullmatch, row[:dense]))
        and all(map(_ID.fullmatch, row[dense:]))
        and bool(re.search("[a-fA-F]", "".join(row)))
        for row in rows
    )
    if alike > 0.8 * len(rows):
        not_ids = _not_ids(dense > len(_DENSE))
        sheet.names = [*not_ids, *_SPARSE]
        sheet.not_ids, sheet.all_ids = not_ids, True
        sheet.notes.insert(0, "raw Criteo")


def _not_ids(labelled: bool) -> dict[str, str]:
    return ({"label": "labels"} if labelled else {}) | dict.fromkeys(_DENSE, "dense features")


def _shape(head: list[str], options: ReadOptions) -> tuple[str, bool] | None:
    """The separator and whether there is a label, if the first lines are Criteo's."""
    lines = [line.rstrip("\n") for line in head if line.strip(" \t\n,;")]
    for delimiter in options.delimiter or "\t,;":
        rows = [line.split(delimiter) for line in lines]
        for dense in (len(_DENSE) + 1, len(_DENSE)):
            if (
                max(map(len, rows), default=0) > dense + 10
                and all(
                    len(row) <= dense + len(_SPARSE)
                    and (dense == len(_DENSE) or row[0] in ("0", "1"))
                    and all(map(_INTEGER.fullmatch, row[:dense]))
                    and all(map(_ID.fullmatch, row[dense:]))
                    for row in rows
                )
                and any(re.search("[a-fA-F]", line) for line in lines)
            ):
                return delimiter, dense > len(_DENSE)
    return None

"""Raw Criteo: no header, and tabs between a label, 13 integers and 26 hexadecimal IDs."""

import re
from functools import partial
from pathlib import Path

from sim.options import ReadOptions
from sim.traces.formats.sheet import Sheet
from sim.traces.formats.text.lines import head_lines
from sim.traces.formats.text.streaming import known_sheet
from sim.traces.formats.text.unquoted import read_unquoted
from ssdcache.errors import InputError

_DENSE = [f"I{number}" for number in range(1, 14)]
_SPARSE = [f"C{number}" for number in range(1, 27)]
_INTEGER = re.compile(r"(-?\d{1,12}(\.0)?)?")
_ID = re.compile(r"([0-9a-fA-F]{8})?")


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
    fields = range(len(not_ids), len(names) + 1)
    sheet = known_sheet(path, options, "raw Criteo", delimiter, names, not_ids, fields[0])
    if delimiter.isascii():
        sheet.read = partial(read_unquoted, path, options.encoding, delimiter, fields)
    return sheet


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

"""Data sets without a header, whose columns are known: raw Criteo and MovieLens ratings."""

import re
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from sim.options import ReadOptions
from sim.traces.formats.files import open_bytes
from sim.traces.formats.sheet import Batch, Sheet, guess_warning
from sim.traces.formats.text.lines import MAX_LINE_BYTES
from sim.traces.formats.text.sniffing import TextLayout
from sim.traces.formats.text.streaming import text_sheet
from ssdcache.errors import InputError

_DENSE = dict.fromkeys((f"I{number}" for number in range(1, 14)), "dense features")
_SPARSE = dict.fromkeys((f"C{number}" for number in range(1, 27)), "")
# Kaggle's test file has no label, and tools that strip lines drop the last, empty IDs.
_CRITEO = r"(?=.*[a-fA-F])((-?\d{1,12}(\.0)?)?\t){13}(([0-9a-fA-F]{8})?\t){0,26}\t?"
_LABEL = r"([01]\t|[-+.\dE]+\t(?=([^\t]*\t){39}))"
_RATING = r"(\d+(\.0)?\t){2}[0-5](\.[05])?\t([789]|1\d)\d{8}(\.0)?\t\t?"
_MOVIELENS = {"userId": "", "movieId": "", "rating": "ratings", "timestamp": "times"}
# Each has a format, a row's cells with a tab after each, and why each column holds no IDs.
_DATA_SETS = (
    ("criteo", _LABEL + _CRITEO, {"label": "labels"} | _DENSE | _SPARSE),
    ("criteo", _CRITEO, _DENSE | _SPARSE),
    ("movielens", _RATING, _MOVIELENS),
)
_MOST_STRIPPED = 15  # from even the longest of the first rows
_TITLES = {"criteo": "raw Criteo", "movielens": "MovieLens ratings"}
# Each piece makes a pass over every table, so larger ones find more of a table still cached.
_PIECE_BYTES = 2**23


def known_sheet(path: Path, options: ReadOptions, layout: TextLayout) -> Sheet | None:
    """If the first rows are those of such a data set. A few odd ones do not matter."""
    asked = (options.format or "").strip().lower()
    if asked not in _TITLES and (asked or layout.header):
        return None
    rows = ["\t".join(row) + "\t" for row in layout.rows]
    widest = max(map(len, layout.rows), default=0) + _MOST_STRIPPED
    possible = [each for each in _DATA_SETS if asked in ("", each[0]) and len(each[2]) <= widest]
    fits = [sum(bool(re.fullmatch(each[1], row)) for row in rows) for each in possible]
    if max(fits, default=0) <= 0.8 * len(rows):
        if asked:
            raise InputError(f"its lines are not those of {_TITLES[asked]}; check --format")
        return None
    name, _, columns = possible[fits.index(max(fits))]
    not_ids = {column: why for column, why in columns.items() if why}
    fields = [*columns, *[""] * (layout.width > len(columns))]
    least = len(not_ids if name == "criteo" else columns)
    sheet = text_sheet(path, options, layout, fields, least_fields=least)
    sheet.names, sheet.not_ids, sheet.all_ids, sheet.headless = list(columns), not_ids, True, False
    sheet.notes.insert(0, _TITLES[name])
    if not (asked or options.columns or options.tables or options.model):
        choices = {f"--format {name}": "to confirm it"}
        sheet.warnings.append(guess_warning(f"That it is {_TITLES[name]} is a guess", choices))
    plain = len(layout.delimiter.encode()) == 1 and not layout.skipped_lines
    if name == "criteo" and plain and options.encoding in (None, "utf-8"):
        sheet.read = partial(_read, path, layout.delimiter, sheet.names, sheet.read)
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

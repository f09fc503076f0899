"""What the first lines of a delimited file show: its separator, any title, and its header."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from sim.traces.duck import MAX_LINE_BYTES, open_text
from sim.traces.options import ReadOptions
from sim.traces.selection import words_of
from ssdcache.errors import InputError

_HEAD_LINES = 200
_MOST_TITLE_ROWS = 20
# Where two fit equally well the earlier wins: the later ones also separate lists within cells.
_DELIMITERS = ("\t", "::", ";", ",", "|", " ")
_NUMBER = re.compile(r"[\[\s]*-?\d[\d\s.,;|^:/+\-eE\]]*")
_HEADER_WORDS = re.compile(
    r"(.*_)?(ids?|step|table|label|key|index|name|type|code|time|timestamp|date|rating|token"
    r"|users?|items?|product|customer|country|category|genres?|tags?|feature|(user|item|movie)id)"
)


@dataclass(frozen=True)
class Layout:
    delimiter: str  # empty for a single column
    skipped_lines: int
    titles: int
    header: list[str] | None
    rows: list[list[str]]  # the first of the data

    @property
    def width(self) -> int:
        return max(len(self.header or ()), _usual_width(self.rows))


def find_layout(path: Path, options: ReadOptions, names_asked_for: list[str]) -> Layout:
    lines = head_lines(path, options.encoding)
    delimiter = _delimiter(lines) if options.delimiter is None else options.delimiter
    numbered = _rows(lines, delimiter)
    if not numbered:
        return Layout(delimiter, len(lines), 0, None, [])
    rows = [cells for _, cells in numbered]
    titles = _titles(rows)
    first, body = rows[titles], rows[titles + 1 :]
    has_header = options.header
    if has_header is None:
        has_header = _is_header(first, body, names_asked_for)
    if has_header:
        return Layout(delimiter, numbered[titles][0], titles, first, body)
    if (
        any(_NUMBER.fullmatch(cell) for row in rows[:titles] for cell in row)
        or options.header is False
    ):
        titles = 0
    return Layout(delimiter, numbered[titles - 1][0] if titles else 0, titles, None, rows[titles:])


def head_lines(path: Path, encoding: str | None) -> list[str]:
    lines: list[str] = []
    characters = 0
    with open_text(path, encoding) as text:
        while len(lines) < _HEAD_LINES and characters < MAX_LINE_BYTES:
            line = text.readline(MAX_LINE_BYTES + 1)
            if len(line) > MAX_LINE_BYTES:
                raise InputError(f"line {len(lines) + 1} is longer than {MAX_LINE_BYTES:,} bytes")
            if "\0" in line:
                raise InputError("it is not UTF-8 text; give --format, or --encoding utf-16")
            if not line:
                break
            lines.append(line)
            characters += len(line)
    return lines


def _rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not empty, each with the number of lines up to its end."""
    # The csv module takes one character, and by default no field above 128 KiB.
    marked = (line.replace(delimiter, "\0") if delimiter else line for line in lines)
    reader = csv.reader(
        (re.sub(r'([^"\0\n]{999})[^"\0\n]+', r"\1", line) for line in marked), delimiter="\0"
    )
    try:
        rows = [
            (reader.line_num, [cell.replace("\0", delimiter).strip() for cell in cells])
            for cells in reader
        ]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from error
    return [(number, cells) for number, cells in rows if any(cells)]


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _delimiter(lines: list[str]) -> str:
    """The one that cuts the most rows into equally many fields."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows = [cells for _, cells in _rows(lines, delimiter)]
        first_split = next((at for at, row in enumerate(rows) if len(row) > 1), len(rows))
        table = rows[first_split:]
        if not table or first_split > _MOST_TITLE_ROWS:
            continue
        # A lone name above cells that split is a column of lists or phrases, not a title.
        if first_split and (any(map(_NUMBER.fullmatch, table[0])) or delimiter == " "):
            if delimiter != "\t" and (delimiter == " " or _is_name(rows[first_split - 1][0])):
                continue
        split = sum(len(row) > 1 for row in table)
        even = sum(len(row) == _usual_width(table) > 1 for row in table)
        # Lines of spaced words or IDs with no even width are one column of lists.
        if split > len(table) / 2 and (even == len(table) or delimiter in "\t::;,"):
            scores[delimiter] = even
        elif len(table[0]) > 1 and delimiter in "\t;," and all(map(_is_name, table[0])):
            scores[delimiter] = 0
    return max(scores, key=scores.__getitem__, default="")


def _is_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d][\w.:-]*", cell))


def _titles(rows: list[list[str]]) -> int:
    """How many rows lie above the table: text that fills few of its columns."""
    width = _usual_width(rows)
    top = rows[: _MOST_TITLE_ROWS + 1]
    for at, row in enumerate(top):
        filled = [cell for cell in row if cell]
        if width == 1:
            is_title = " " in row[0] and any(
                _is_name(r[0]) or r[0].isdigit() for r in top[at + 1 : at + 4]
            )
            is_title &= not _NUMBER.fullmatch(row[0]) and sum(" " in r[0] for r in rows) <= 3
        else:
            is_title = (len(filled) == 1 and bool(row[0])) or len(row) < width - 1
            is_title &= not _NUMBER.fullmatch(row[0])
            # Rows padded to the full width could be data, unless a header follows them.
            is_title &= len(row) < width or any(
                sum(map(bool, later)) > 1 and not any(map(_NUMBER.fullmatch, later))
                for later in top[at + 1 : at + 6]
            )
        if not is_title or at == len(top) - 1:
            return at
    return 0


def _is_header(first: list[str], body: list[list[str]], names_asked_for: list[str]) -> bool:
    asked = {name.lower() for name in names_asked_for if not name.isdigit()}
    if any(cell.lower() in asked for cell in first):
        return True
    named = [cell for cell in first if cell]
    # pandas names the columns of a bare matrix 0, 1, 2, after a blank for its index.
    if first == ["", *map(str, range(len(first) - 1))]:
        return True
    if any(map(_NUMBER.fullmatch, named)):
        return False
    columns = list(
        zip(*(row[-len(first) :] for row in body if len(row) >= len(first)), strict=True)
    )
    for name, cells in zip(first, columns, strict=False):
        values = [cell for cell in cells if cell]
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in values)
        if name not in values and not _is_missing_or_hex(name) and numbers > 0.9 * len(values):
            return True
    if any(_HEADER_WORDS.fullmatch(words_of(name)) for name in named):
        if not any(name in cells for name, cells in zip(first, columns, strict=False)):
            return True
    if all(map(_is_missing_or_hex, named)):
        return False
    raise InputError(
        f"the first row ({', '.join(named)[:80]}) may be names or IDs; give --header or --no-header"
    )


def _is_missing_or_hex(cell: str) -> bool:
    return bool(re.fullmatch(r"|NA|NaN|nan|NULL|null|None|(?=.*\d)[0-9a-f]{8,}|[a-f]{8}", cell))

"""What the first lines of a delimited file show: its separator, and where its table starts."""

import csv
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from sim.options import ReadOptions
from sim.traces.formats.text.headers import (
    NUMBER,
    count_header_words,
    folded,
    is_header,
    read_header,
)
from sim.traces.formats.text.words import has_digit
from ssdcache.errors import InputError

_MOST_TITLE_ROWS = 20
# Where two fit equally well the earlier wins: the later ones also separate lists within cells.
_DELIMITERS = ("\t", "::", ";", ",", "|", " ", "\x01", "\uff0c")


@dataclass(frozen=True)
class TextLayout:
    delimiter: str  # empty for a single column
    skipped_lines: int = 0
    titles: int = 0
    header: list[str] | None = None  # the columns' names
    header_rows: list[list[str]] = field(default_factory=list)  # as they are written
    rows: list[list[str]] = field(default_factory=list)  # the first of the data
    lines: list[str] = field(default_factory=list)  # those rows as they are written
    has_comments: bool = False  # no row that begins with `# ` is a sample, even with all its fields

    @property
    def width(self) -> int:
        return max(len(self.header or ()), _usual_width(self.rows))


def find_layout(lines: list[str], options: ReadOptions, names_asked_for: list[str]) -> TextLayout:
    delimiter = _delimiter(lines) if options.delimiter is None else options.delimiter
    numbered = _rows(lines, delimiter)
    if not numbered:
        return TextLayout(delimiter, len(lines))
    rows = [cells for _, cells in numbered]
    words = {len(row[0].split()) for row in rows}
    lined_up = not delimiter and len(words) == 1 < min(words) and "  " in "".join(lines)
    if lined_up and options.delimiter is None:
        raise InputError(
            "its columns seem to be lined up with spaces; save it with one separator between "
            "fields or, if each line is one list, give --delimiter none"
        )
    titles = _titles(rows)
    asked = {name.lower() for name in names_asked_for if not name.isdigit()}
    has_header = options.header
    if has_header is None:
        first = rows[titles]
        listed = not delimiter and (options.list_separator or "\0") in first[0]
        has_header = not (listed and has_digit(first[0])) and is_header(
            first, rows[titles + 1 :], asked
        )
    names, count = read_header(rows[titles:], asked) if has_header else (None, 0)
    if not has_header:
        is_list = delimiter == options.list_separator and '"' not in "".join(lines)
        if is_list and options.delimiter is None and not (options.columns or options.tables):
            return find_layout(lines, options.changed(delimiter="none"), names_asked_for)
        if options.header is False or any(map(NUMBER.fullmatch, chain(*rows[:titles]))):
            titles = 0
    end = titles + count
    headers = set(map(folded, rows[titles:end]))
    width = max(map(len, rows[end:]), default=0)
    has_comments = _has_comments([row[0] for row in rows[end:]], width)
    data = [
        (last, cells)
        for last, cells in numbered[end:]
        if not (
            (cells[0].startswith("# ") and (has_comments or len(cells) < width))
            or (headers and folded(cells) in headers)
        )
    ]
    written = [
        "".join(lines[last - 1 - "".join(row).count("\n") : last]).rstrip("\n")
        for last, row in data
    ]
    skipped, body = numbered[end - 1][0] if end else 0, [cells for _, cells in data]
    return TextLayout(
        delimiter, skipped, titles, names, rows[titles:end], body, written, has_comments
    )


def _has_comments(first_cells: list[str], width: int) -> bool:
    """In a column of text `# 1` may be an ID, unless the file is a bare list of words."""
    others = [cell for cell in first_cells if not cell.startswith("#")]
    texts = [cell for cell in others if not NUMBER.fullmatch(cell)]
    are_words = width == 1 and not any(" " in cell for cell in texts)
    return 2 * len(others) > len(first_cells) and (are_words or 2 * len(texts) < len(others))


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
    for delimiter in filter("".join(lines).__contains__, _DELIMITERS):
        rows = [cells for _, cells in _rows(lines, delimiter)]
        above = next((at for at, row in enumerate(rows) if len(row) > 1), len(rows))
        table = rows[above:]
        if not table or above > _MOST_TITLE_ROWS or _is_one_column(rows, above, delimiter):
            continue
        if delimiter == " " and all(sum(map(bool, row)) < 2 for row in table):
            continue
        width = _usual_width(table)
        even = sum(len(row) == width > 1 for row in table)
        # Where these give no even width, they are in one column of phrases or lists.
        if delimiter in " |\uff0c" and even < len(table):
            continue
        if 2 * sum(len(row) > 1 for row in table) > len(table) or all(map(_is_name, table[0])):
            scores[delimiter] = even
    return max(scores, key=scores.__getitem__, default="")


def _is_one_column(rows: list[list[str]], above: int, delimiter: str) -> bool:
    """Whether the unsplit rows at the top head one column of lists or phrases, and are no title."""
    if not above or delimiter in " \t":
        return above > 0 and delimiter == " "
    return _is_name(rows[above - 1][0]) and any(map(NUMBER.fullmatch, rows[above]))


def _is_name(cell: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d][\w.:-]*", cell))


def _titles(rows: list[list[str]]) -> int:
    """How many rows lie above the table."""
    width, top = _usual_width(rows), rows[: _MOST_TITLE_ROWS + 1]

    def is_title(at: int) -> bool:
        row, below = top[at], top[at + 1 : at + 6]
        if NUMBER.fullmatch(row[0]) or not below:
            return False
        if width == 1:
            phrases = sum(" " in cells[0] for cells in rows)
            return " " in row[0] and phrases <= 3 and any(" " not in cells[0] for cells in below)
        if len(row) < max(width - 1, 2):
            return True
        if " " in row[0] and not any(row[1:]) and not any(" " in cells[0] for cells in below):
            return True
        # Any other padded row, or one that is a field short, is a title only above a header.
        sparse = len(row) < width or (bool(row[0]) and not any(row[1:]))
        return sparse and any(
            sum(map(bool, cells)) > 1
            and count_header_words(cells) > 0
            and not any(map(NUMBER.fullmatch, cells))
            for cells in below
        )

    return next(at for at in range(len(top)) if not is_title(at))

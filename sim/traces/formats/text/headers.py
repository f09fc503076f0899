"""Whether a delimited table begins with a header, how many rows that has, and what it names."""

import re
from collections.abc import Iterator
from itertools import accumulate

from sim.support.names import words_of
from sim.traces.formats.text.words import MISSING_WORDS, has_digit
from ssdcache.errors import InputError

NUMBER = re.compile(r"[\[\s]*-?\d[\d\s.,;|^:/+\-eE\]]*")
_HEADER_WORDS = re.compile(
    r"(.*_)?(ids?|step|table|label|click|key|index|name|type|code|time|timestamp|date|rating|token"
    r"|users?|items?|product|customer|country|category|genres?|tags?|feature|(user|item|movie)id)"
)
_TYPE = re.compile(r"(u?int(eger)?|bigint|long|float|double|str(ing)?|text|object|bool)\d*|\(.*\)")
_DIGITS = re.compile(r"\d+")
_HEX = re.compile(r"(?=.*\d)[0-9a-f]{8,}|[a-f]{8}")

Row = list[str]


def count_header_words(cells: Row) -> int:
    return sum(bool(_HEADER_WORDS.fullmatch(words_of(cell))) for cell in cells)


def folded(row: Row) -> str:
    return "\0".join(row).lstrip("\ufeff").lower()


def is_header(first: Row, body: list[Row], asked: set[str]) -> bool:
    """`asked` has the names that the user gave, in lower case."""
    if any(cell.lower() in asked for cell in first):
        return True
    # pandas names the columns of a bare matrix 0, 1, 2, after a blank for its index.
    if first == ["", *map(str, range(len(first) - 1))]:
        return True
    named = [cell for cell in first if cell]
    columns = _columns(first, body)
    if _is_numbered(first) and _could_not_continue(first, body) and not _recurs(first, columns):
        return True
    if numbers := [cell for cell in named if NUMBER.fullmatch(cell)]:
        return _is_header_with_numbers(first, numbers, columns)
    if _count_like_their_columns(first, columns) > 1 and not count_header_words(named):
        return False
    if _names_over_numbers(first, columns) or _is_second_header(body, first):
        return True
    if count_header_words(named) and not _recurs(first, columns):
        return True
    if all(map(_is_missing_or_hex, named)):
        return False
    raise _undecided(first)


def may_be_numbered_header(rows: list[Row]) -> bool:
    """Whether the first row could number the columns, and could be data."""
    first = rows[0]
    if len(first) == 2:  # a list of edges often begins with 0,1 too
        return first == ["0", "1"] and not _recurs(first, _columns(first, rows[1:]))
    return _is_numbered(first) or (len(first) > 3 and _counts_up(first))


def read_header(rows: list[Row], asked: set[str]) -> tuple[Row, int]:
    """The columns' names, and how many of the rows they take up."""
    upper = rows[0]
    if not _is_second_header(rows[1:], upper):
        return upper, 1
    lower = rows[1]
    names = _names_of_two(upper, lower, asked)
    # pandas gives the index's name a third row of its own.
    if rows[2][0] and not any(rows[2][1:]) and not NUMBER.fullmatch(rows[2][0]):
        return [rows[2][0], *names[1:]], 3
    return names, 2


def _is_second_header(rows: list[Row], upper: Row) -> bool:
    """Whether the first of `rows` is more of the header. One odd ID must not be taken for that."""
    if len(rows) < 2 or len(upper) < 2 or len(rows[0]) != len(upper) or rows[0] == upper:
        return False
    lower = rows[0]
    columns = _columns(lower, [row for row in rows[1:] if row != upper and any(row[1:])])
    if not columns or _recurs(lower, columns) or any(map(NUMBER.fullmatch, lower)):
        return False
    names = _names_over_numbers(lower, columns)
    if _groups_columns(upper):
        return bool(names or count_header_words(lower) > 1)
    wordy = [name for name in names if _TYPE.fullmatch(name) or not has_digit(name)]
    return len(wordy) > 1 or any(map(_TYPE.fullmatch, names)) or count_header_words(names) > 0


def _names_of_two(upper: Row, lower: Row, asked: set[str]) -> Row:
    """The upper row may group the columns, or the lower one give their types or units."""

    def score(row: Row) -> tuple[bool, bool, int]:
        is_types = any(map(_TYPE.fullmatch, row))
        distinct = not (_groups_columns(row) or is_types)
        return any(cell.lower() in asked for cell in row), distinct, count_header_words(row)

    if score(upper) > score(lower) and not _groups_columns(upper):
        return upper
    groups: Iterator[str] = accumulate(upper, lambda before, cell: cell or before)
    return [
        f"{group}.{name}" if name and group and lower.count(name) > 1 else name or above
        for group, above, name in zip(groups, upper, lower, strict=True)
    ]


def _groups_columns(row: Row) -> bool:
    """Whether its cells repeat, or leave gaps as merged cells do. An index's name may be blank."""
    named = [cell for cell in row if cell]
    return len(set(named)) < len(named) or not all(row[1:-1]) or len(named) < len(row) - 1


def _is_header_with_numbers(first: Row, numbers: Row, columns: list[Row]) -> bool:
    are_numbered = len(numbers) > 1 and _counts_up(numbers)
    if names := _names_over_numbers(first, columns):
        if count_header_words(names) or are_numbered:
            return True
        if len(names) > 1 and all(map(str.isalpha, names)):
            raise _undecided(first)
    # Whole numbers that count up are no data in a column that has none below them.
    return are_numbered and any(
        name in numbers
        and len(cells) > 1
        and all(c and not c.lstrip("-").isdigit() for c in cells)
        and not all(re.search(r"[\s,;|^]|\.0+$", cell) for cell in cells)
        for name, cells in zip(first, columns, strict=False)
    )


def _is_numbered(row: Row) -> bool:
    return len(row) > 2 and row[0] == "0" and _counts_up(row)


def _could_not_continue(first: Row, body: list[Row]) -> bool:
    """IDs that were numbered as they appeared begin 0, 1, 2 too, but then go on from there."""
    second = body[0] if body else []
    return any(cell.isdecimal() and float(cell) >= 2 * len(first) for cell in second)


def _counts_up(cells: Row) -> bool:
    return any(cells == list(map(str, range(first, first + len(cells)))) for first in (0, 1))


def _columns(first: Row, body: list[Row]) -> list[Row]:
    # Files that were joined end to end repeat their header.
    own = folded(first)
    others = [row[-len(first) :] for row in body if len(row) >= len(first) and folded(row) != own]
    return list(map(list, zip(*others, strict=True)))


def _recurs(first: Row, columns: list[Row]) -> bool:
    return any(name and name in cells for name, cells in zip(first, columns, strict=False))


def _names_over_numbers(first: Row, columns: list[Row]) -> Row:
    names = []
    for name, cells in zip(first, columns, strict=False):
        if not (name in cells or _is_missing_or_hex(name) or NUMBER.fullmatch(name)):
            values = [cell for cell in cells if not _is_missing_or_hex(cell) or cell.isdigit()]
            if sum(bool(NUMBER.fullmatch(cell)) for cell in values) > 0.9 * len(values):
                names.append(name)
    return names


def _count_like_their_columns(first: Row, columns: list[Row]) -> int:
    """Cells such as U17 above U4: they differ from the one below only in their digits."""
    return sum(
        _DIGITS.sub("0", cell) == _DIGITS.sub("0", cells[0])
        for cell, cells in zip(first, columns, strict=False)
        if _DIGITS.search(cell)
    )


def _is_missing_or_hex(cell: str) -> bool:
    return not cell or cell in MISSING_WORDS or bool(_HEX.fullmatch(cell))


def _undecided(first: Row) -> InputError:
    shown = ", ".join(filter(None, first))[:80]
    return InputError(f"the first row ({shown}) may be names or IDs; give --header or --no-header")

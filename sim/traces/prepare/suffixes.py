"""What a column's first cells hold besides IDs: a weight or label after each, or a list's marks."""

import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np

from sim.traces.formats.text.pairs import CLOCK, DECIMAL, id_share, is_fraction, seconds_are_ids
from sim.traces.formats.text.words import has_digit
from sim.traces.prepare.cells import MISSING_WORDS
from sim.traces.prepare.columns import Text

_CELLS, _CELL_CHARACTERS = 200, 2**11
_SUFFIXED = {
    ":": re.compile(rf"(.+):({DECIMAL.pattern})"),
    "-": re.compile(r"(.+)-([01])"),
}
_WORD = re.compile(r"[^\s,;|^\[\]'\"]+")
_MARK = re.compile(r'[^0-9A-Za-z\0\r\n"\x7f-\U0010ffff]')


class Suffix(NamedTuple):
    mark: str
    dropped: bool
    guessed: bool
    example: str


def find_suffix(
    text: Text, nested: bool, drop: bool | None, separator: str | None
) -> Suffix | None:
    """As in `5:0.25` or MIND's `N3-1`. `drop` and `separator` are the user's, if they gave any."""
    words: list[str] = []
    is_list = nested
    for cell in islice(text.filled_cells(), _CELLS):
        own = _WORD.findall(cell[:_CELL_CHARACTERS])[: -1 if len(cell) > _CELL_CHARACTERS else None]
        words += own
        is_list |= len(own) > 1
        # Most columns have no suffix, which shows at once.
        if len(words) > 10 and not any(mark in word for word in words[:10] for mark in _SUFFIXED):
            return None
    words = [word for word in words if word not in MISSING_WORDS and not CLOCK.fullmatch(word)]
    for mark, pattern in _SUFFIXED.items():
        pairs = [list(found.groups()) for word in words if (found := pattern.fullmatch(word))]
        if mark != separator and len(pairs) > (0 if drop else 0.9 * len(words)):
            # No ID has a fraction.
            sure = drop or any(is_fraction(second) for _, second in pairs)
            dropped = sure or _is_suffix(pairs, is_list)
            guessed = not sure and (dropped or any(has_digit(first) for first, _ in pairs))
            return Suffix(mark, dropped, guessed, mark.join(pairs[0]))
    return None


def find_list_mark(text: Text, first: int, has_lists: bool) -> tuple[str, str] | None:
    """A mark that could divide the cells from `first` on, and a cell with it."""
    places = np.flatnonzero(np.diff(text.offsets[first:]))[:_CELLS] + first
    filled = (text.cell(at).strip() for at in places)
    cells = [cell[:_CELL_CHARACTERS] for cell in filled if cell[:1] not in "[({"]
    cells = [cell for cell in cells if not (cell.isalnum() or DECIMAL.fullmatch(cell))]
    if has_lists:  # of which only those with a plain word were not split
        cells = [c for c in cells if not (set(c) & set("|^") or all(map(has_digit, c.split())))]
        return next(((" ", cell) for cell in cells if " " in cell), None)
    for mark, _ in Counter(_MARK.findall("\n".join(cells))).most_common(3):
        lists = {cell: own for cell in cells if len(own := [*filter(None, cell.split(mark))]) > 1}
        prefixed = mark != " " and len({(*own[:-1],) for own in lists.values()}) == 1  # as tag_17
        if lists and (not prefixed or has_digit(next(iter(lists.values()))[0])):
            return mark, next(iter(lists))
    return None


def _is_suffix(pairs: list[list[str]], is_list: bool) -> bool:
    firsts, seconds = ({pair[side] for pair in pairs} for side in (0, 1))
    # Such as item:17, which is an ID with a prefix.
    if len(firsts) == 1 or (seconds_are_ids(pairs) and not has_digit("".join(firsts))):
        return False
    if not id_share(pairs):
        return is_list or len(seconds) > 1
    return is_list and not seconds_are_ids(pairs)

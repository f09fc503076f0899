"""What the marks in cells mean: a weight or label after each ID, or a list that was kept whole."""

import re
import unicodedata
from collections import Counter
from itertools import islice
from typing import NamedTuple

from sim.traces.formats.text.pairs import CLOCK, DECIMAL, id_share, is_fraction, seconds_are_ids
from sim.traces.formats.text.words import MISSING_WORDS, has_digit
from sim.traces.prepare.columns import Text

_CELLS, _CELL_CHARACTERS = 200, 2**11
_SUFFIXED = {
    ":": re.compile(rf"(.+):({DECIMAL.pattern})"),
    "-": re.compile(r"(.+)-([01])"),
}
_WORD = re.compile(r"[^\s,;|^\[\]'\"]+")
_PARTS_OF_LETTERS = ("Mn", "Mc", "Cf")
_MARK = re.compile(r'[^\w\0\r\n"\x7f]|_')


class Suffix(NamedTuple):
    mark: str
    dropped: bool
    guessed: bool
    example: str


def find_suffix(
    text: Text, first: int, nested: bool, drop: bool | None, separator: str | None
) -> Suffix | None:
    """As in `5:0.25` or MIND's `N3-1`. `drop` and `separator` are the user's, if they gave any."""
    words: list[str] = []
    is_list = nested
    for cell in islice(text.filled_cells(first), _CELLS):
        own = _WORD.findall(cell[:_CELL_CHARACTERS])[: -1 if len(cell) > _CELL_CHARACTERS else None]
        words += own
        is_list |= len(own) > 1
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


def find_list_mark(
    text: Text, first: int, has_lists: bool, known: set[str], late: bool
) -> tuple[str, str] | None:
    """A mark besides the `known` that could divide the cells around `first`, and a cell with it."""
    around = islice(text.filled_cells(max(first - _CELLS // 2, 0)), _CELLS)
    filled = [cell.strip()[:_CELL_CHARACTERS] for cell in around]
    cells = [cell for cell in filled if cell[:1] not in "[({" and cell not in MISSING_WORDS]
    cells = [cell for cell in cells if not (cell.isalnum() or DECIMAL.fullmatch(cell))]
    if has_lists:  # of which only those with a plain word were not split
        cells = [c for c in cells if not (set(c) & set("|^") or all(map(has_digit, c.split())))]
        return next(((" ", cell) for cell in cells if " " in cell), None)
    for mark, _ in Counter(_MARK.findall("\n".join(cells))).most_common():
        lists = [(cell, own) for cell in cells if len(own := [*filter(None, cell.split(mark))]) > 1]
        if not lists or mark in known or unicodedata.category(mark) in _PARTS_OF_LETTERS:
            continue
        # As in tag_17, most IDs may have one prefix, unless it comes `late`, after a whole batch.
        prefixed = len({(*own[:-1],) for _, own in lists}) == 1 and 2 * len(lists) > len(filled)
        if late or not prefixed or mark.isspace() or has_digit(lists[0][1][0]):
            return mark, lists[0][0]
    return None


def _is_suffix(pairs: list[list[str]], is_list: bool) -> bool:
    firsts, seconds = ({pair[side] for pair in pairs} for side in (0, 1))
    # Such as item:17, which is an ID with a prefix.
    if len(firsts) == 1 or (seconds_are_ids(pairs) and not has_digit("".join(firsts))):
        return False
    if not id_share(pairs):
        return is_list or len(seconds) > 1
    return is_list and not seconds_are_ids(pairs)

"""Whether a column's IDs have a weight or a label after them, as in `5:0.25` or MIND's `N3-1`."""

import re
from itertools import islice
from typing import NamedTuple

from sim.traces.formats.text.pairs import CLOCK, DECIMAL, id_share, is_fraction, seconds_are_ids
from sim.traces.prepare.cells import MISSING_WORDS
from sim.traces.prepare.columns import Text

_CELLS, _CELL_CHARACTERS = 200, 2**11
_SUFFIXED = {
    ":": re.compile(rf"(.+):({DECIMAL.pattern})"),
    "-": re.compile(r"(.+)-([01])"),
}
_WORD = re.compile(r"[^\s,;|^\[\]'\"]+")


class Suffix(NamedTuple):
    mark: str
    dropped: bool
    doubtful: bool
    example: str


def find_suffix(text: Text, nested: bool, drop: bool | None) -> Suffix | None:
    """From the first cells. `drop` is the user's choice, if they made one."""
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
        if len(pairs) > (0 if drop else 0.9 * len(words)):
            dropped, doubtful = (True, False) if drop else _is_suffix(pairs, is_list)
            return Suffix(mark, dropped, doubtful, mark.join(pairs[0]))
    return None


def _is_suffix(pairs: list[list[str]], is_list: bool) -> tuple[bool, bool]:
    """Whether the second parts are no part of the IDs, and whether that is in doubt."""
    if any(is_fraction(second) for _, second in pairs):
        return True, False
    firsts, seconds = ({pair[side] for pair in pairs} for side in (0, 1))
    # Such as item:17, which is an ID with a prefix.
    if len(firsts) == 1 or (seconds_are_ids(pairs) and not re.search(r"\d", "".join(firsts))):
        return False, False
    if not id_share(pairs):
        return is_list or len(seconds) > 1, not is_list and len(seconds) > 1
    return is_list and not seconds_are_ids(pairs), True

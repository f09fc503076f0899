"""Which columns hold IDs, where the user did not say, and which of those guesses are doubtful."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from sim.traces.formats.sheet import Sheet
from sim.traces.formats.text.pairs import CLOCK
from sim.traces.prepare.column_names import (
    DENSE,
    LABELS,
    ROW_NUMBERS,
    TIMES,
    hint_of,
    names_feedback,
)
from sim.traces.prepare.columns import Text
from sim.traces.prepare.heads import HEAD_SAMPLES, Head, read_heads

_DATE = re.compile(
    rf"\s*((\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?)([ T].*)?|{CLOCK.pattern})"
)
_FRACTION = re.compile(r"\.\d*[1-9]\d*(?![\deE])|[eE]-\d")
_TRUTH = re.compile(r"true|false", re.IGNORECASE)
_PROSE = re.compile(r"([^\W\d]+[,.]? ){3}")
# Folders that only cut the samples into files.
_PART = re.compile(
    r"(part(ition)?|shard|split|fold|chunk|file|bucket|rank|worker|epoch|run|version|p)(_?id)?",
    re.IGNORECASE,
)
# From 1992 to 2039, in seconds.
_EARLIEST, _LATEST = 7e8, 2.2e9
# With fewer values than this, a column's range says little.
_ENOUGH_VALUES = 8


class Guess(NamedTuple):
    reason: str = ""  # why the column is left out; empty if it is taken
    doubt: str = ""  # what the user should know of it, if the guess may be wrong


def guess_columns(
    sheet: Sheet, candidates: list[str]
) -> tuple[dict[str, Guess], Mapping[str, Head]]:
    """A guess for each candidate, and the first values of those that had to be looked at."""
    settled = {name: guess for name in candidates if (guess := _without_values(name, sheet))}
    heads = read_heads(sheet, [name for name in candidates if name not in settled])
    last = len(sheet.names) - len(sheet.partitions) - 1
    guesses = {}
    for at, name in enumerate(candidates):
        if name in settled:
            guesses[name] = settled[name]
        elif guess := _by_name(name, heads[name]) or _by_type(heads[name]):
            guesses[name] = guess
        elif len(heads) > 1 and sheet.headless:
            guesses[name] = _as_times(heads[name]) or _by_position(heads[name], at, last)
        elif len(heads) > 1:
            as_row_numbers = _as_row_numbers(name, heads[name], len(heads))
            guesses[name] = _as_times(heads[name]) or as_row_numbers or _by_spelling(heads[name])
        else:
            guesses[name] = Guess()
    return guesses, heads


def _without_values(name: str, sheet: Sheet) -> Guess | None:
    hint = hint_of(name)
    if name in sheet.not_ids:
        return Guess(sheet.not_ids[name])
    if name in sheet.partitions:
        if sheet.all_ids or _PART.fullmatch(name) or (hint and hint.reason == TIMES):
            return Guess("folder names")
        if hint is None:
            return Guess(doubt="comes from the names of folders")
    elif sheet.all_ids:
        return Guess()
    if hint and hint.sure and hint.reason not in ("", LABELS, ROW_NUMBERS):
        return Guess(hint.reason)
    return Guess() if len(sheet.names) == 1 and not (hint and hint.reason) else None


def _by_name(name: str, head: Head) -> Guess | None:
    hint = hint_of(name)
    if hint is None:
        return _as_feedback(head) if names_feedback(name) else None
    if hint.reason == LABELS and len(head.ids) and head.ids.max() > 100:
        return Guess(LABELS, "has larger values than labels have")
    if hint.reason == ROW_NUMBERS and head.distinct < len(head.ids):
        is_index = name.startswith(("Unnamed", "__"))
        return Guess(ROW_NUMBERS, "" if is_index else "has values that repeat")
    return Guess(hint.reason, "" if hint.sure else f"is named like {hint.reason}")


def _as_feedback(head: Head) -> Guess | None:
    if head.lies_within(-1, 1):
        return Guess(LABELS)
    if not head.multi_hot and head.lies_within(0, 2**62):
        return Guess(doubt="may hold counts")
    return None


def _by_type(head: Head) -> Guess | None:
    values = head.values
    if not isinstance(values, Text):
        if values.dtype.kind in "Mmb":
            return Guess(LABELS if values.dtype.kind == "b" else TIMES)
    else:
        for pattern, reason in ((_DATE, TIMES), (_TRUTH, LABELS)):
            cells = islice(values.filled_cells(), HEAD_SAMPLES)
            if pattern.fullmatch(next(cells, "")) and all(map(pattern.fullmatch, cells)):
                return Guess(reason)
    return Guess(DENSE) if not len(head.ids) and _mostly_fractional(head) else None


def _mostly_fractional(head: Head) -> bool:
    """A lone fraction among whole numbers is more likely a damaged ID, and must be reported."""
    if isinstance(head.values, Text):
        cells = islice(head.values.filled_cells(), HEAD_SAMPLES)
        fractions = [bool(_FRACTION.search(cell)) for cell in cells]
    else:
        fractions = (
            list(head.values[:HEAD_SAMPLES] % 1 > 0) if head.values.dtype.kind == "f" else []
        )
    return sum(fractions) > max(len(fractions) // 20, len(fractions) > 2)


def _as_times(head: Head) -> Guess | None:
    """A few hashed IDs could lie in their range, but hardly many."""
    ids = head.ids[head.ids != 0]  # lists are padded with zeros
    if not len(ids):
        return None
    varied = 5 * len(np.unique(ids)) > len(ids)
    for unit in (1, 10**3, 10**6, 10**9) if varied else ():
        if np.mean((ids > _EARLIEST * unit) & (ids < _LATEST * unit)) > 0.95:
            return Guess(TIMES, "has numbers that look like times")
    year, month, day = ids // 10**4, ids // 100 % 100, ids % 100
    if ((year > 1990) & (year < 2040) & (month > 0) & (month < 13) & (day > 0) & (day < 32)).all():
        return Guess(TIMES, "has numbers that look like dates")
    return None


def _by_position(head: Head, at: int, last: int) -> Guess:
    """Without a header, labels stand first or last, and ratings after a user and an item."""
    enough = len(head.ids) >= _ENOUGH_VALUES
    if not head.multi_hot and head.lies_within(-1, 1) and (enough or head.distinct > 1):
        is_label = enough and at in (0, last)
        return Guess(LABELS if is_label else "", "has only values such as labels have")
    if at == 0 and head.counts_up:
        users = " (as do users before their items, for --format user-items)" if last > 4 else ""
        return Guess(doubt=f"counts up as row numbers do{users}")
    if at > 1 and not head.multi_hot and head.lies_within(0, 5):
        return Guess(doubt="has only values such as ratings have")
    return _by_spelling(head)


def _as_row_numbers(name: str, head: Head, columns: int) -> Guess | None:
    if name.lower() == "id" and head.counts_up:
        return Guess(ROW_NUMBERS)
    if name.lower() == "id" and columns > 2 and head.distinct == len(head.ids) > 2 * _ENOUGH_VALUES:
        return Guess(ROW_NUMBERS, "never repeats, as if it numbered the samples")
    return None


def _by_spelling(head: Head) -> Guess:
    if isinstance(head.values, Text):
        cells = list(islice(head.values.filled_cells(), 20))
        if 2 * sum(bool(_PROSE.search(cell[:200])) for cell in cells) > len(cells):
            return Guess(doubt="looks like prose")
        if any(re.search(r"[\x01-\x08]", cell) for cell in cells):
            return Guess(doubt="has control characters, which may be a --list-separator")
        is_float = bool(cells) and all(re.fullmatch(r"-?\d+\.0+", cell) for cell in cells)
    else:
        is_float = head.values.dtype.kind == "f"
    return Guess(doubt="is written as floats, as dense features are" if is_float else "")

"""Which columns hold IDs, where the user did not say, and for which the file does not either."""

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
    said: bool = False  # by its name or its type
    weak: bool = False  # it is taken after all, if the trace would lack a table without it


def guess_columns(
    sheet: Sheet, candidates: list[str], separator: str | None
) -> tuple[dict[str, Guess], Mapping[str, Head]]:
    """A guess for each candidate, and the first values of those that had to be looked at."""
    settled = {name: guess for name in candidates if (guess := _without_values(name, sheet))}
    heads = read_heads(sheet, [name for name in candidates if name not in settled], separator)
    ends = 0, len(sheet.names) - len(sheet.partitions) - 1
    guesses = {}
    for at, name in enumerate(candidates):
        guess = settled.get(name) or _by_name(name, heads[name]) or _by_type(heads[name], separator)
        if not guess and len(heads) > 1:
            guess = _as_times(heads[name]) or (
                _as_labels(heads[name], at in ends)
                if sheet.headless
                else _as_row_numbers(name, heads[name], len(heads))
            )
        named = name in sheet.list_separators or name.lower() in ("id", "ids")
        guesses[name] = guess or Guess(said=named or len(candidates) == 1)
    return guesses, heads


def _without_values(name: str, sheet: Sheet) -> Guess | None:
    hint = hint_of(name)
    if name in sheet.not_ids:
        return Guess(sheet.not_ids[name], said=True)
    if name in sheet.partitions:
        if sheet.all_ids or _PART.fullmatch(name) or (hint and hint.reason == TIMES):
            return Guess("folder names", said=True)
        if hint is None:
            return Guess()
    elif sheet.all_ids:
        return Guess(said=not sheet.headless or len(sheet.names) - len(sheet.partitions) == 1)
    if hint and hint.sure and hint.reason not in ("", LABELS, ROW_NUMBERS):
        return Guess(hint.reason, said=True)
    return Guess(said=True) if len(sheet.names) == 1 and not (hint and hint.reason) else None


def _by_name(name: str, head: Head) -> Guess | None:
    hint = hint_of(name)
    if hint is None:
        is_label = names_feedback(name) and head.lies_within(-1, 1)
        return Guess(LABELS, said=True) if is_label else None
    if hint.reason == ROW_NUMBERS and not name.startswith(("Unnamed", "__")):
        return Guess(ROW_NUMBERS, said=head.counts_up, weak=head.distinct < len(head.ids))
    weak = not hint.sure or (hint.reason == LABELS and head.ids.max(initial=0) > 100)
    return Guess(hint.reason, said=not weak, weak=weak)


def _by_type(head: Head, separator: str | None) -> Guess | None:
    values = head.values
    if not isinstance(values, Text):
        if values.dtype.kind in "Mmb":
            return Guess(LABELS if values.dtype.kind == "b" else TIMES, said=True)
    else:
        for pattern, reason in ((_DATE, TIMES), (_TRUTH, LABELS)):
            filled = islice(values.filled_cells(), HEAD_SAMPLES)
            cells = (cell.strip().partition(separator or "\0")[0] for cell in filled)
            if pattern.fullmatch(next(cells, "")) and all(map(pattern.fullmatch, cells)):
                return Guess(reason, said=reason == LABELS)
    return Guess(DENSE, said=True) if not len(head.ids) and _mostly_fractional(head) else None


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
            return Guess(TIMES, weak=True)
    for clock in (1, 10**2, 10**4, 10**6, 10**9):  # as in 20310405, with any digits of a time
        dates = ids // clock
        parts = (dates // 10**4, 1991, 2039), (dates // 100 % 100, 1, 12), (dates % 100, 1, 31)
        if all(low <= part.min() and part.max() <= high for part, low, high in parts):
            return Guess(TIMES, weak=True)
    return None


def _as_labels(head: Head, first_or_last: bool) -> Guess | None:
    few = len(head.ids) >= _ENOUGH_VALUES and not head.multi_hot and head.lies_within(-1, 1)
    return Guess(LABELS, weak=True) if few and first_or_last else None


def _as_row_numbers(name: str, head: Head, columns: int) -> Guess | None:
    if name.lower() == "id" and head.counts_up:
        return Guess(ROW_NUMBERS, said=True)
    if name.lower() == "id" and columns > 2 and head.distinct == len(head.ids) > 2 * _ENOUGH_VALUES:
        return Guess(ROW_NUMBERS, weak=True)
    return None

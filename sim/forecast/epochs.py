"""Recognises a trace that passes over the same samples again.

New rows then stop coming at once, where a stream of new samples brings them ever more slowly, and
each rare row comes back as often as it came before.
"""

from typing import NamedTuple

import numpy as np

from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel

_MOST_ROWS = 2**16  # that are looked at
_FEWEST_ROWS = 10  # that are a sign of anything
_FEWEST_STEPS = 4
# Of an epoch's rows. A small table may well cycle by itself, as the day of the week does.
_LEAST_SHARE = 0.1
_SLACK = 0.25  # an epoch need not end with a step, and may drop its last samples
_USES = np.dtype([(name, np.int64) for name in ("first", "last", "lookups")])


class Epochs(NamedTuple):
    steps: float  # of one
    first_end: int  # the step by which the trace has been through a whole one
    reshuffled: bool
    tables: tuple[int, ...]  # those that repeat; others may have new rows, such as random negatives

    @property
    def first_start(self) -> int:
        return max(self.first_end - int(np.ceil(self.steps)), 0)


def find_epochs(trace: Trace) -> Epochs | None:
    shift = (len(trace.keys) // _MOST_ROWS).bit_length()
    whole, tables = row_uses(trace, 0, trace.steps, shift), trace.row_tables[:: 1 << shift]
    firsts = whole["first"]

    def by_table(rows: Array) -> Array:
        return np.bincount(tables[rows], minlength=len(trace.tables))

    # The last step is often short, and so tells nothing by what it lacks.
    used, steps = whole["lookups"] > 0, trace.steps - 1
    lately = steps // 32 + 1
    stopped = 4 * steps * by_table(firsts >= steps - lately) <= lately * by_table(used)
    rows = used & stopped[tables]
    end = _end_of_new_rows(np.sort(firsts[rows]), steps)
    if not end or rows.sum() < _LEAST_SHARE * (used & (firsts < end)).sum():
        return None
    if not (epochs := _repetition(trace, end, rows, shift)):
        return None
    # The rows of a last batch that was dropped are new in the next epoch.
    end, width = epochs.first_end, epochs.first_end // 8 + 1
    in_a_step = by_table(used & (firsts >= end - width) & (firsts < end)) / width
    repeating = by_table(firsts >= end) <= (1 + _SLACK) * in_a_step + _FEWEST_ROWS * stopped
    return epochs._replace(tables=tuple(np.flatnonzero(repeating).tolist()))


def row_uses(trace: Trace, start: int, stop: int, shift: int = 0) -> Array:
    """Within those steps, for every `2**shift`th row."""
    uses = np.zeros(len(trace.keys[:: 1 << shift]), _USES)
    stop = min(stop, trace.steps)
    _note_uses(trace.rows, trace.counts, trace.starts, start, stop, shift, uses)
    return uses


def _end_of_new_rows(firsts: Array, steps: int) -> int | None:
    """The step after which the most rows that were due stayed away, and hardly any came."""
    ends = np.unique(firsts) + 1
    ends = ends[(ends >= _FEWEST_STEPS) & (ends < steps)]
    width, seen = np.maximum(ends // 8, _FEWEST_STEPS - 1), np.searchsorted(firsts, ends)
    rate, later = (seen - np.searchsorted(firsts, ends - width)) / width, len(firsts) - seen
    absent = rate * np.minimum(width, steps - ends) - 2 * later - 4 * (later - rate).clip(0)
    return int(ends[absent.argmax()]) if absent.max(initial=0) >= _FEWEST_ROWS else None


def _repetition(trace: Trace, end: int, rows: Array, shift: int) -> Epochs | None:
    """Whether the rare rows of the epoch that ends there are used as much in the next."""
    before = row_uses(trace, 0, end, shift)[rows]
    lasts = np.sort(before["last"][before["lookups"] > 0])
    # A recording may begin within an epoch. The first whole one is the least that has every row.
    start = int(lasts[max(len(before) - len(lasts), len(lasts) // end // 2)])
    if start > max(end // 32, 1):
        before = row_uses(trace, start, end, shift)[rows]
    else:
        start = 0
    steps = end - start
    after, lookups = row_uses(trace, end, end + steps, shift)[rows], before["lookups"]
    rare = (lookups > 0) & (lookups <= np.quantile(lookups[lookups > 0], 0.25))
    due = lookups[rare].sum() * after["lookups"].sum() / lookups.sum()
    gaps = (after["first"] - before["first"])[rare & (after["lookups"] > 0)]
    too_many = (after["lookups"] - lookups)[rare].clip(0).sum()
    if steps < _FEWEST_STEPS or len(gaps) < _FEWEST_ROWS or too_many > _SLACK * len(gaps):
        return None
    came = after["lookups"][rare].sum() / due
    alike = gaps[abs(gaps - np.median(gaps)) <= max(steps / 20, 1)]
    if len(alike) >= (1 - _SLACK) * len(gaps) and 2 * alike.mean() > steps and came > _SLACK:
        end = max(end, int(np.ceil(alike.mean())))
        return Epochs(float(alike.mean()), end, False, ()) if end < trace.steps else None
    return Epochs(steps, end, True, ()) if abs(came - 1) <= _SLACK else None


@kernel
def _note_uses(
    rows: Array, counts: Array, starts: Array, start: int, stop: int, shift: int, uses: Array
) -> None:
    for step in range(start, stop):
        for at in range(starts[step], starts[step + 1]):
            if not rows[at] & ((1 << shift) - 1):
                own = uses[rows[at] >> shift]
                if not own.lookups:
                    own.first = step
                own.last = step
                own.lookups += counts[at]

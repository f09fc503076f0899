"""What a trace shows of how soon its rows come back, table by table, from one pass."""

from typing import NamedTuple

import numpy as np

from sim.forecast.epochs import Epochs, row_uses
from sim.support.scratch import pieces, scratch_zeros
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.jit.intrinsics import AHEAD, prefetch

LAGS_PER_OCTAVE = 4
_PERIODS = 8
_EVEN_LAGS = 32
# `last` is one more than the step, so that zeros are rows not seen yet.
_ROW = np.dtype(
    [("last", np.uint32), ("uses", np.uint32), ("in_period", np.uint32), ("pairs", np.float32)]
)


class Reuse(NamedTuple):
    """Counts are by table, and by the stretch from one of `lags` to the next."""

    lags: Array  # in steps, ascending from 0 to the trace's length
    gaps: Array  # uses that came more than that long after the row's previous one
    edges: Array  # rows first used that long after the start, or last used before the end; halved
    later_rows: Array  # by table: those first used in the second half
    drift: float
    """0 if each row's uses spread evenly over the trace, and 1 if they all lie close together."""

    def new_rows(self) -> Array:
        """At each lag but the last: a step's rows that so many steps before it did not use."""
        beyond = np.cumsum((self.gaps + self.edges)[:, ::-1], axis=1)[:, ::-1]
        rates: Array = np.minimum.accumulate(beyond / (self.lags[-1] - self.lags[:-1]), axis=1)
        return rates


def measure_reuse(trace: Trace, steps: int) -> Reuse:
    """Of the trace's first steps."""
    lags = _lags(steps)
    stretches, rows, gaps, edges = _followed(trace, 0, lags)
    later_rows = edges[:, np.searchsorted(lags, steps // 2) :].sum(axis=1)
    together, uses = _close_rows(rows, trace.row_tables, stretches, edges)
    by_chance = 1 / _PERIODS
    drift = max(together / uses - by_chance, 0) / (1 - by_chance) if uses else 0.0
    return Reuse(lags, gaps, edges / 2, later_rows, drift)


def measure_epoch(trace: Trace, epochs: Epochs) -> tuple[Array, Array]:
    """Ages, and by table the new rows of a step at each, in a job of nothing but such epochs."""
    start, steps = epochs.first_start, epochs.first_end - epochs.first_start
    # Rows that an epoch uses once all come back at its length, so the lags close in on that too.
    evenly = np.rint(np.linspace(0, steps, _EVEN_LAGS + 1)).astype(np.int64)
    lags = np.unique([*_lags(steps), *evenly, *(steps - _lags(steps // _EVEN_LAGS + 1))])
    stretches, _, gaps, _ = _followed(trace, start, lags)
    uses = row_uses(trace, start, epochs.first_end)
    used = uses["lookups"] > 0
    around = stretches[steps - 1 - (uses["last"] - uses["first"])[used]]
    np.add.at(gaps, (trace.row_tables[used], around), 1)
    rates = np.pad(np.cumsum(gaps[:, ::-1], axis=1)[:, ::-1] / steps, [(0, 0), (0, 1)])
    if not epochs.reshuffled:
        return lags.astype(float), rates * steps / epochs.steps
    # docs/forecasts.md has the reasoning. `left` is the share of the samples that a window lacks.
    left = (1 - lags / steps).clip(0.1 / steps)
    return steps * np.log1p(-np.log(left)), rates * left * (1 - np.log(left))


def _lags(steps: int) -> Array:
    halvings = np.arange(LAGS_PER_OCTAVE * steps.bit_length() + 1) / LAGS_PER_OCTAVE
    return np.unique(np.rint([0, *(steps / 2**halvings)])).astype(np.int64)


def _followed(trace: Trace, start: int, lags: Array) -> tuple[Array, Array, Array, Array]:
    """Over the longest lag: the stretch of each age, the rows, their gaps and their first uses."""
    steps = int(lags[-1])
    stretches = scratch_zeros(steps, np.uint8)
    for part in pieces(0, steps):
        stretches[part] = np.searchsorted(lags, np.arange(part.start, part.stop), "right") - 1
    gaps, edges = np.zeros((2, len(trace.tables), len(lags) - 1))
    rows, starts = np.zeros(len(trace.keys), _ROW), trace.starts[start : start + steps + 1]
    _follow_rows(trace.rows, starts, trace.row_tables, stretches, rows, gaps, edges)
    return stretches, rows, gaps, edges


@kernel
def _follow_rows(
    entries: Array,
    starts: Array,
    row_tables: Array,
    stretches: Array,
    rows: Array,
    gaps: Array,
    edges: Array,
) -> None:
    steps = len(stretches)
    for step in range(steps):
        period_start = -(-(step * _PERIODS // steps) * steps // _PERIODS)
        for at in range(starts[step], starts[step + 1]):
            later = entries[min(at + 2 * AHEAD, len(entries) - 1)]
            prefetch(rows, later)
            prefetch(row_tables, later)
            row, table = rows[entries[at]], row_tables[entries[at]]
            if row.last:
                gaps[table, stretches[step - row.last]] += 1
            else:
                edges[table, stretches[step]] += 1
            earlier = row.in_period if row.last > period_start else 0
            row.pairs += earlier
            row.last, row.uses, row.in_period = step + 1, row.uses + 1, earlier + 1


@kernel
def _close_rows(
    rows: Array, row_tables: Array, stretches: Array, edges: Array
) -> tuple[float, float]:
    """Over the uses of rows that return: the share of a row's other uses in the same period."""
    together = uses = 0.0
    for at in range(len(rows)):
        row = rows[at]
        if row.last:
            edges[row_tables[at], stretches[len(stretches) - row.last]] += 1
        if row.uses > 1:
            together += 2 * row.pairs / (row.uses - 1)
            uses += row.uses
    return together, uses

"""A trace's footprint: the distinct rows in a window of any length, up to that of the job."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from sim.forecast.laws import QUANTILES, Laws
from sim.forecast.reuse import LAGS_PER_OCTAVE, Reuse, measure_reuse
from sim.traces.trace import Trace
from ssdcache.arrays import Array

# The end of a range with fewer misses, the best guess, and the end with more.
Side = Literal[-1, 0, 1]
_MOST_FITS = 32


@dataclass(frozen=True, eq=False)
class Footprint:
    recorded_steps: int
    ages: Array  # in steps, ascending from 0
    new_rows: Array
    """By side, table and age: a step's rows that so many steps before it did not use."""
    recorded_rows: Array  # by table
    most_rows: Array  # likewise: its height, or infinity if that is not declared
    drift: float

    def arrivals(self, side: Side) -> Array:
        by_table: Array = self.new_rows[side + 1]
        return by_table

    def rows_within(self, new_rows: Array) -> Array:
        """At each age: the distinct rows of that many steps, given some tables' `arrivals`."""
        return _summed(self.ages, new_rows)

    def rows_to_come(self, steps: float, side: Side) -> Array:
        """By table: those first used after the recorded steps, and within that many."""
        within = self.rows_within(self.arrivals(side))
        now, then = at_ages(self.ages, within, np.array([self.recorded_steps, steps])).T
        rows: Array = then - now
        return rows


def fit_footprint(trace: Trace, recorded_steps: int, job_steps: int) -> Footprint:
    """From the trace's first steps. Up to half their number it is measured, not fitted."""
    reuse = measure_reuse(trace.miniature, recorded_steps)
    known = int(np.searchsorted(reuse.lags, recorded_steps / 2, "right"))
    doublings = np.arange(
        1, np.log2(max(job_steps / recorded_steps, 1)) + 1, 1 / 2 / LAGS_PER_OCTAVE
    )
    beyond = recorded_steps * 2 ** (doublings - 1 + 1 / 2 / LAGS_PER_OCTAVE)
    ages = np.concatenate([reuse.lags, beyond])
    measured = reuse.new_rows()[:, :known]
    new_rows = np.zeros((len(QUANTILES), len(trace.tables), len(ages)))
    new_rows[:, :, :known] = measured
    heights = trace.rate * np.array([table.height for table in trace.tables], float)
    declared = np.array([table.height_declared for table in trace.tables])
    laws = _laws_for(tuple(reuse.lags))
    for tables in _fitted_together(measured[:, -1]):
        counts = reuse.gaps[tables].sum(axis=0), reuse.edges[tables].sum(axis=0)
        shares = laws.extend(
            *counts, heights[tables].sum(), bool(declared[tables].all()), ages[known - 1 :]
        )
        new_rows[:, tables, known:] = measured[tables, -1:] * shares[:, None, 1:]
    seen = reuse.edges.sum(axis=1)
    _stop_when_full(reuse, ages, new_rows, np.where(declared, heights - seen, np.inf))
    most_rows = np.where(declared, [table.height for table in trace.tables], np.inf)
    return Footprint(
        recorded_steps, ages, new_rows / trace.rate, seen / trace.rate, most_rows, reuse.drift
    )


def at_ages(ages: Array, values: Array, wanted: Array) -> Array:
    """Interpolates along the last axis, and stays level past its end."""
    places = np.interp(wanted, ages, np.arange(len(ages)))
    before = np.minimum(places.astype(np.int64), len(ages) - 2)
    between: Array = values[..., before] + (places - before) * np.diff(values)[..., before]
    return between


@lru_cache(maxsize=4)
def _laws_for(lags: tuple[int, ...]) -> Laws:
    """All the caches of a job have the same lags."""
    return Laws(np.array(lags))


def _summed(ages: Array, rates: Array) -> Array:
    """Over the steps before each age, with the rate falling evenly from one age to the next."""
    stretches = np.diff(ages) * (rates[..., :-1] + rates[..., 1:]) / 2 - np.diff(rates) / 2
    return np.cumsum(np.concatenate([np.zeros_like(rates[..., :1]), stretches], -1), -1)


def _fitted_together(arriving: Array) -> Iterator[Array]:
    """The tables with the most new rows are fitted apart, and the rest as one."""
    tables = np.argsort(-arriving, kind="stable")[: np.count_nonzero(arriving)]
    yield from tables[:_MOST_FITS, None]
    if len(tables) > _MOST_FITS:
        yield tables[_MOST_FITS:]


def _stop_when_full(reuse: Reuse, ages: Array, new_rows: Array, unseen: Array) -> None:
    """No table brings more new rows than its height has left."""
    end = len(reuse.lags) - 1
    future = new_rows[..., end:]
    future *= _summed(ages[end:], future) < unseen[:, None]

"""What is worked out once for each cache's part of the trace, whatever its size and policy."""

import threading
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from sim.config.cache import Cache, Span
from sim.forecast.curve import Curve, job_curve
from sim.forecast.epochs import Epochs, find_epochs
from sim.forecast.trace_forecast import TraceForecast, used_rows
from sim.support.cores import in_parallel
from sim.traces.miss_curve import miss_curves
from sim.traces.sampling import thinned
from sim.traces.subset import bases, row_ids, split, with_own_tables
from sim.traces.trace import Trace
from ssdcache.arrays import Array

Spans = tuple[Span, ...]


class TraceParts:
    """Threads share one, and each worker of a cluster has its own."""

    def __init__(self, trace: Trace, jobs: int = 1) -> None:
        self.trace, self.jobs = trace, jobs
        self.whole = tuple(Span(at, 0, table.height) for at, table in enumerate(trace.tables))
        self._cut = {(self.whole, trace.steps): trace}
        self._cut_with: dict[Spans, Sequence[Spans]] = {}
        self._forecasts: dict[tuple[Spans, int], TraceForecast] = {}
        self._curves: dict[tuple[Trace, int | None, int], Curve] = {}
        self._lock = threading.Lock()

    @cached_property
    def sample(self) -> "TraceParts":
        """Of few enough rows to guide a search quickly. A small trace is its own."""
        if (thin := thinned(self.trace, self.jobs)) is self.trace:
            return self
        sample = TraceParts(thin, self.jobs)
        sample._cut_with = self._cut_with
        return sample

    def cut_together(self, parts: Sequence[Spans]) -> None:
        """When one of these is asked for, all are cut in one pass."""
        self._cut_with |= dict.fromkeys(parts, parts)

    def expect(self, parts: Sequence[Spans], job_steps: int | None) -> None:
        """These are cut together, and then forecast side by side."""
        self.cut_together(parts)
        self.of(parts[0])
        if job_steps:
            in_parallel(lambda spans: self.used_rows(spans, job_steps), set(parts), self.jobs)

    @cached_property
    def epochs(self) -> Epochs | None:
        return find_epochs(self.trace)

    def of(self, spans: Spans, most_steps: int | None = None) -> Trace:
        """A range's keys are its own, as in FBGEMM: local row numbers, after the spans before."""
        whole, steps = self.trace.steps, min(most_steps or self.trace.steps, self.trace.steps)
        with self._lock:
            if (spans, whole) not in self._cut:
                wanted = [spans, *self._cut_with.get(spans, ())]
                uncut = _disjoint(each for each in wanted if (each, whole) not in self._cut)
                for each, part in zip(uncut, _cut(self.trace, uncut, self.jobs), strict=True):
                    self._cut[each, whole] = part
            if (spans, steps) not in self._cut:
                self._cut[spans, steps] = self._cut[spans, whole].first_steps(steps)
            return self._cut[spans, steps]

    def forecast(self, spans: Spans, job_steps: int) -> TraceForecast:
        epochs = self.epochs if job_steps > self.trace.steps else None
        new = TraceForecast(self.of(spans, job_steps), job_steps, epochs)
        return self._forecasts.setdefault((spans, job_steps), new)

    def used_rows(self, spans: Spans, job_steps: int | None) -> list[int]:
        """By table, in the whole job."""
        return used_rows(self.of(spans), self.forecast(spans, job_steps) if job_steps else None)

    def rows_in_flight(self, cache: Cache, depth: int) -> int:
        return self.of(cache.spans, cache.job_steps).most_pinned(depth)

    def curve(self, cache: Cache, scored_from: int, on_sample: bool = False) -> Curve:
        """LRU's misses over the scored steps of the whole job."""
        trace = (self.sample if on_sample else self).of(cache.spans, cache.job_steps)
        if (key := (trace, cache.job_steps, scored_from)) not in self._curves:
            [recorded] = miss_curves(trace, scored_from, by_table=False)
            forecast = self.forecast(cache.spans, cache.job_steps) if cache.job_steps else None
            self._curves[key] = job_curve(forecast, recorded, scored_from)
        return self._curves[key]


def _disjoint(parts: Iterable[Spans]) -> list[Spans]:
    """The first, and those that share no rows with it or each other. Only columns share any."""
    chosen, taken = [], set[Span]()
    for spans in dict.fromkeys(parts):
        if taken.isdisjoint(spans):
            chosen.append(spans)
            taken.update(span for span in spans if span.height)
    return chosen


def _cut(trace: Trace, parts: Sequence[Spans], jobs: int) -> list[Trace]:
    strided = any(span.stride > 1 for spans in parts for span in spans)
    owners, keys = (_by_remainder if strided else _by_range)(trace, parts)
    heights = [{span.table: span.height for span in spans} for spans in parts]
    return with_own_tables(trace, split(trace, owners, keys, len(parts), jobs), heights, jobs)


def _by_remainder(trace: Trace, parts: Sequence[Spans]) -> tuple[Array, Array]:
    """Each row's owner, and its key there. As in the PyTorch modules, that is the whole's key."""
    stride = max(span.stride for spans in parts for span in spans)
    owners = np.full((len(trace.tables), stride), len(parts), np.int32)
    for owner, spans in enumerate(parts):
        for span in spans:
            owners[span.table, span.first_row] = owner
    return owners[trace.row_tables, row_ids(trace) % stride], trace.keys


def _by_range(trace: Trace, parts: Sequence[Spans]) -> tuple[Array, Array]:
    """The same, where each span is a range of the whole's keys."""
    firsts = bases([table.height for table in trace.tables]).tolist()
    ranges = [(0, len(parts), 0)]  # its first key, its owner, and what turns its keys into theirs
    for owner, spans in enumerate(parts):
        own_firsts = bases([span.height for span in spans]).tolist()
        for (table, first_row, height, _), own_first in zip(spans, own_firsts, strict=False):
            if height:
                first = firsts[table] + first_row
                ranges += [(first, owner, own_first - first), (first + height, len(parts), 0)]
    # Where one span ends and another starts, the latter comes last.
    edges, owners, shifts = np.array(sorted(ranges, key=lambda each: (each[0], -each[1]))).T
    at = np.searchsorted(edges, trace.keys, "right") - 1
    return owners.astype(np.int32)[at], trace.keys + shifts[at]

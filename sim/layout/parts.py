"""What is worked out once for each cache's part of the trace, whatever its size and policy."""

import threading
from functools import cached_property

import numpy as np

from sim.config.cache import Cache, Span
from sim.forecast.curve import Curve, job_curve
from sim.forecast.trace_forecast import TraceForecast, used_rows
from sim.traces.miss_curve import miss_curves
from sim.traces.sampling import thinned
from sim.traces.subset import row_ids, subset
from sim.traces.trace import Trace

Spans = tuple[Span, ...]


class TraceParts:
    """Threads share one, and each worker of a cluster has its own."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.whole = tuple(Span(at, 0, table.height) for at, table in enumerate(trace.tables))
        self._cut = {(self.whole, trace.steps): trace}
        self._forecasts: dict[tuple[Spans, int], TraceForecast] = {}
        self._curves: dict[tuple[Trace, int | None, int], Curve] = {}
        self._lock = threading.Lock()

    @cached_property
    def sample(self) -> "TraceParts":
        """Of few enough rows to guide a search quickly. A small trace is its own."""
        sample = thinned(self.trace)
        return self if sample is self.trace else TraceParts(sample)

    def of(self, spans: Spans, most_steps: int | None = None) -> Trace:
        """Its keys are its own, as in FBGEMM: local row numbers, after the spans before."""
        whole, steps = self.trace.steps, min(most_steps or self.trace.steps, self.trace.steps)
        with self._lock:
            if (spans, whole) not in self._cut:
                firsts, heights = np.zeros((2, len(self.trace.tables)), np.int64)
                for table, first_row, height in spans:
                    firsts[table], heights[table] = first_row, height
                ids = row_ids(self.trace) - firsts[self.trace.row_tables]
                keep = (ids >= 0) & (ids < heights[self.trace.row_tables])
                self._cut[spans, whole] = subset(self.trace, keep, heights.tolist(), ids)
            if (spans, steps) not in self._cut:
                self._cut[spans, steps] = self._cut[spans, whole].first_steps(steps)
            return self._cut[spans, steps]

    def forecast(self, spans: Spans, job_steps: int) -> TraceForecast:
        new = TraceForecast(self.of(spans, job_steps), job_steps)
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

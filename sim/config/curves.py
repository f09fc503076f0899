"""What is worked out once for each cache's part of the trace, whatever its size and policy."""

from sim.config.cache import Cache
from sim.config.sharding import SubTraces
from sim.config.warmup import first_scored
from sim.forecast.curve import Curve, job_curve
from sim.forecast.trace_forecast import TraceForecast
from sim.options import RunOptions
from sim.traces.miss_curve import miss_curves
from sim.traces.trace import Trace


class Curves:
    def __init__(self, traces: SubTraces, run: RunOptions) -> None:
        """`traces` may be a sample of the caches' own."""
        self._traces = traces
        self._run = run
        self._outlooks: dict[tuple[Trace, int], TraceForecast] = {}
        self._curves: dict[Trace | TraceForecast, Curve] = {}

    def outlook(self, trace: Trace, job_steps: int | None) -> TraceForecast | None:
        if job_steps is None:
            return None
        return self._outlooks.setdefault((trace, job_steps), TraceForecast(trace, job_steps))

    def of(self, cache: Cache) -> Curve:
        """LRU's misses over the scored steps of the whole job."""
        trace, outlook, run = (
            self._traces.of(cache.spans, cache.trace.steps),
            cache.outlook,
            self._run,
        )
        if (key := outlook or trace) not in self._curves:
            scored_from = first_scored(trace.steps, run.warmup, run.warm_start)
            [recorded] = miss_curves(trace, scored_from, by_table=False)
            self._curves[key] = job_curve(outlook, recorded, scored_from)
        return self._curves[key]

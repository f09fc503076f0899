"""Replays and simulates recommendation-model traces through `ssdcache`.

The names in `__all__` are the public interface; the modules behind them are private.
"""

from typing import TYPE_CHECKING

from ssdcache.imports import lazy_exports
from ssdcache.planner.prefetchers import Prefetcher

if TYPE_CHECKING:
    from sim.api import (
        calibrate,
        compare,
        convert,
        diagnose,
        generate,
        inspect,
        mrc,
        read_trace,
        replay,
        simulate,
        tune,
    )
    from sim.commands.tune.result import Tuning
    from sim.results.curves import Curves
    from sim.results.diagnosis import Diagnosis
    from sim.results.inspection import Inspection
    from sim.results.ranking import Ranking
    from sim.results.runs import Result, Run
    from sim.traces.trace import Trace

__all__ = [
    "Curves",
    "Diagnosis",
    "Inspection",
    "Prefetcher",
    "Ranking",
    "Result",
    "Run",
    "Trace",
    "Tuning",
    "calibrate",
    "compare",
    "convert",
    "diagnose",
    "generate",
    "inspect",
    "mrc",
    "read_trace",
    "replay",
    "simulate",
    "tune",
]

__getattr__ = lazy_exports(
    __name__,
    Curves="results.curves",
    Diagnosis="results.diagnosis",
    Inspection="results.inspection",
    Ranking="results.ranking",
    Result="results.runs",
    Run="results.runs",
    Trace="traces.trace",
    Tuning="commands.tune.result",
    calibrate="api",
    compare="api",
    convert="api",
    diagnose="api",
    generate="api",
    inspect="api",
    mrc="api",
    read_trace="api",
    replay="api",
    simulate="api",
    tune="api",
)

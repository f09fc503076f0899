"""Whether a trace is long enough to size a cache from."""

from sim.model.steady import MIN_STEADY_STEPS
from sim.results.inspection import TraceFigures
from sim.support.units import counted, show_share, show_size
from sim.traces.trace import Trace


def verdict(trace: Trace, totals: TraceFigures) -> str:
    if trace.sample:
        return (
            f"This is a sample of {show_share(trace.rate)} of the rows, and the tables and rows "
            "below are the sample's own. simulate, mrc and tune scale it back up."
        )
    if not totals["long_enough"]:
        return (
            f"Too short to size a cache from: in {counted(trace.steps, 'step')}, a cache of the "
            f"{totals['rows_in_flight']:,} rows in flight may not fill, turn over and then run "
            f"{MIN_STEADY_STEPS} steps. Record more, or forecast with --job-length."
        )
    rows = totals["sizable_cache_rows"]
    return (
        f"Long enough to size a cache of up to {show_size(rows * totals['row_bytes'], rows)}. "
        f"A larger one may not settle before the trace ends. In the last quarter "
        f"{show_share(totals['new_row_rate'])} of each step's rows are new, which no cache can hit."
    )

"""What is in a trace, table by table, and whether it is long enough to size a cache from."""

import numpy as np

from sim.commands.first_samples import first_samples
from sim.config.sizes import plain_row_bytes
from sim.model.steady import MIN_STEADY_STEPS
from sim.options import Inspect, RowOptions
from sim.results.inspection import FirstSample, Inspection, TableFigures, TraceFigures
from sim.support.ratios import complement, ratio
from sim.traces.formats.sheet import Sheet
from sim.traces.prepare.extraction import Extractor
from sim.traces.read import read_trace
from sim.traces.trace import Trace
from sim.wording.inspection import verdict
from ssdcache.arrays import Array


def inspect_trace(options: Inspect) -> Inspection:
    samples: list[FirstSample] = []

    def examine(sheet: Sheet, extractor: Extractor) -> None:
        samples[:] = first_samples(sheet, extractor, options)

    trace = read_trace(options.trace, options, options.progress, examine)
    tables, totals = _figures(trace, options)
    words = verdict(trace, totals)
    return Inspection(
        trace=trace, tables=tables, totals=totals, first_samples=samples, verdict=words
    )


def _figures(whole: Trace, rows: RowOptions) -> tuple[list[TableFigures], TraceFigures]:
    """A sample is described by the rows that it has."""
    trace = whole.miniature
    half, last_quarter = trace.steps // 2, trace.steps - max(trace.steps // 4, 1)
    early, late = trace.uses(0, half, lookups=True), trace.uses(half, lookups=True)
    recent, is_new = trace.uses(last_quarter), trace.uses(0, last_quarter) == 0
    uses = trace.uses()
    by_table = np.argsort(trace.row_tables, kind="stable")
    groups = np.split(by_table, np.cumsum([table.distinct_rows for table in trace.tables])[:-1])
    tables: list[TableFigures] = []
    for table, own in zip(trace.to_dict()["tables"], groups, strict=True):
        lookups = early[own] + late[own]
        tables.append(
            table
            | {
                "pooling_factor": ratio(
                    table["lookups"], trace.samples and trace.samples * len(table["features"])
                ),
                "distinct_rows_per_step": int(uses[own].sum()) / trace.steps,
                "hottest_1pct_share": ratio(
                    int(lookups[_hottest(lookups)].sum()), table["lookups"]
                ),
                "rows_seen_once": int(np.count_nonzero(lookups == 1)),
                "new_row_rate": ratio(int(is_new[own].sum()), int(recent[own].sum())),
                "hot_set_drift": _drift(early[own], late[own]),
            }
        )
    row_bytes = plain_row_bytes(trace, rows)
    widest = max(row_bytes)
    own_bytes = sum(t.distinct_rows * size for t, size in zip(trace.tables, row_bytes, strict=True))
    # A cache has filled and turned over, whatever its policy, once twice its rows have been seen.
    seen = np.count_nonzero(trace.uses(0, max(trace.steps - MIN_STEADY_STEPS, 0)))
    sizable, in_flight = int(seen) // 2, trace.most_pinned(1)
    totals: TraceFigures = {
        "row_bytes": widest,
        "distinct_bytes": own_bytes,
        "padding_share": complement(own_bytes, trace.distinct_rows * widest),
        "largest_step_rows": trace.most_pinned(0),
        "rows_in_flight": in_flight,
        "new_row_rate": ratio(int(is_new.sum()), int(recent.sum())),
        "sizable_cache_rows": sizable,
        "long_enough": sizable >= in_flight,
    }
    return tables, totals


def _hottest(lookups: Array) -> Array:
    return np.argsort(-lookups, kind="stable")[: -(-len(lookups) // 100)]


def _drift(early: Array, late: Array) -> float | None:
    """How much less of the second half the first half's hot set covers than its own does."""
    if not early.any():
        return None
    return complement(int(late[_hottest(early)].sum()), int(late[_hottest(late)].sum()))

"""Outlines of a trace itself: how it was read, its tables, and its miss curves."""

from collections.abc import Iterator
from pathlib import Path

from sim.report.outline import Facts, Outline, grid
from sim.results.curves import CurvePoint, Curves
from sim.results.inspection import Inspection, TableFigures
from sim.results.summary import Estimate, Repetition
from sim.support.ratios import complement
from sim.support.units import counted, listing, show_bytes, show_number, show_share, show_size
from sim.traces.trace import Trace
from sim.wording.curves import curves_scope, curves_verdict

_TABLE_SIZES, _MOST_TABLES, _MOST_RAW = 5, 8, 240


def trace_facts(trace: Trace, *, brief: bool = True) -> list[tuple[str, str]]:
    reading, most = trace.reading, 4 if brief else 1000
    files = listing((Path(file).name for file in reading.files), 3)
    size = (
        f"{counted(trace.steps, 'step')}, {counted(trace.lookups, 'lookup')}, "
        f"{counted(trace.distinct_rows, 'distinct row')} in {counted(len(trace.tables), 'table')}"
    )
    if trace.sample:
        size += f"; a sample that keeps {counted(len(trace.keys), 'row')}"
    if trace.skipped_lookups:
        size += f"; {trace.skipped_lookups:,} skipped as padding or pruned"
    taken = [feature for table in trace.tables for feature in table.features]
    numbered = ("columns " if len(taken) > 1 else "column ") if all(map(str.isdigit, taken)) else ""
    columns = f"took {numbered}{listing(taken, most)}"
    reasons: dict[str, list[str]] = {}
    for name, reason in reading.left_out.items():
        if reason != "steps":  # a note already names that column
            reasons.setdefault(reason, []).append(name)
    if reasons:
        columns += "; left out " + ", ".join(
            f"{listing(names, most)} ({why})" for why, names in reasons.items()
        )
    return [
        ("Trace", f"{files}: {size}" if files else size),
        ("Read as", f"{', '.join([reading.format, *reading.notes])}; {columns}"),
    ]


def size_forms(rows: int, size_bytes: int, trace: Trace) -> str:
    forms = f"{show_size(size_bytes, rows)}: "
    forms += f"{show_share(rows / trace.distinct_rows)} of the trace's rows"
    if trace.declared_rows:
        forms += f", {show_share(rows / trace.declared_rows)} of the tables'"
    return forms


def inspection_outline(inspection: Inspection) -> Outline:
    trace, totals = inspection.trace, inspection.totals
    facts = trace_facts(trace, brief=False)
    facts.append(
        (
            "A step",
            f"up to {counted(totals['largest_step_rows'], 'distinct row')}; "
            f"{totals['rows_in_flight']:,} in flight with lookahead:1",
        )
    )
    rows = (
        f"{show_bytes(totals['distinct_bytes'])} in all, at {totals['row_bytes']:,} B "
        "for the widest"
    )
    if totals["padding_share"]:
        rows += f"; padding them to that wastes {show_share(totals['padding_share'])} of a cache"
    facts.append(("Rows", rows))
    if trace.step_time_ms:
        facts.append(("Step time", f"{show_number(trace.step_time_ms)} ms, recorded"))
    return Outline(
        inspection.verdict,
        [
            Facts("", facts),
            *_first_samples(inspection),
            grid("", map(_table_row, inspection.tables)),
        ],
        trace.reading.warnings,
        "Rows are distinct rows, and A step has those of a mean step. A height marked ~ is only "
        "inferred. Pooling is the lookups in a sample. Top 1% is the share of lookups that go to "
        "the most used 1% of rows. New rows is the share of a step's rows that are new, late in "
        "the trace. Drift is how far that top 1% changes between the trace's halves.",
    )


def _first_samples(inspection: Inspection) -> Iterator[Facts]:
    rows, noun = [], "step" if inspection.trace.world_size else "sample"
    for number, sample in enumerate(inspection.first_samples, 1):
        raw, lookups = sample["raw"], sample["lookups"]
        features = [
            f"{name}: [{', '.join(map(repr, ids))}"
            + (f" and {more:,} more]" if (more := lookups[name] - len(ids)) else "]")
            for name, ids in sample["ids"].items()
            if ids or inspection.trace.samples
        ]
        read = "; ".join(features[:_MOST_TABLES]) or "no lookup"
        if len(features) > _MOST_TABLES:
            read += f"; and {len(features) - _MOST_TABLES:,} more"
        rows.append(
            (f"{noun.title()} {number}", raw[:_MOST_RAW] + "..." if raw[_MOST_RAW:] else raw)
        )
        rows.append(("  looks up", read))
    if rows:
        yield Facts(f"The first {noun}s, as written and as understood", rows)


def curves_outline(curves: Curves, details: bool) -> Outline:
    trace, totals, sample = curves.trace, curves.totals, curves.totals["sampled_rows"]
    ranged = (curves.config["job_steps"] or 0) > trace.steps
    rows = [
        {
            "Cache": show_bytes(point["cache_bytes"]),
            "Rows": f"{point['cache_rows']:,}",
            "Of the trace's rows": show_share(point["cache_rows"] / trace.distinct_rows),
            "Misses/step": _marked(point, show_number(point["unique_misses"] / totals["steps"])),
            "Hit rate": _marked(point, show_share(point["hit_rate"])),
            **({"Range": _hit_range(point, totals["unique_indices"])} if ranged else {}),
        }
        for point in curves.curve
    ]
    facts = trace_facts(trace)
    if ranged and (forecast := curves.forecast):
        used = Estimate(
            forecast["distinct_rows"], forecast["distinct_rows_low"], forecast["distinct_rows_high"]
        )
        facts += [
            job_rows_fact(used),
            backtest_fact(forecast["backtest_error"], forecast["epochs"]),
        ]
    outline = Outline(
        curves_verdict(curves, ranged),
        [Facts("", facts), grid("", rows, 0)],
        curves.warnings,
        f"Estimated from {counted(sample, 'sampled row')}. " if sample else "",
        scope=curves_scope(curves),
    )
    outline.basis += (
        f"{'An estimate of the' if curves.curve[0]['estimate'] else 'The exact'} curve of lru "
        "without lookahead. Sizes marked ~ are approximate: they do not hold the largest step"
        f"{', or hold too few sampled rows' if sample else ''}."
    )
    by_table = [(name, _in_a_line(own, details)) for name, own in curves.table_curves.items()]
    if len(by_table) > _MOST_TABLES and not details:
        outline.basis += " --details shows each table's curve."
    elif len(by_table) > 1:
        outline.sections.append(Facts("Each table's hit rate with a cache to itself", by_table))
    return outline


def _in_a_line(curve: list[CurvePoint], details: bool) -> str:
    if not details and len(curve) > _TABLE_SIZES:
        curve = curve[:: -(len(curve) // (_TABLE_SIZES - 1))][::-1]
    return "; ".join(
        f"{_marked(p, show_share(p['hit_rate']))} at {show_bytes(p['cache_bytes'])}" for p in curve
    )


def job_rows_fact(rows: Estimate) -> tuple[str, str]:
    return "The job uses", f"{rows.best:,} ({rows.low:,} to {rows.high:,}) distinct rows"


def backtest_fact(backtest_error: float, epochs: Repetition | None) -> tuple[str, str]:
    if epochs and not epochs["growing_tables"]:
        return "Epochs", f"{epochs['steps']:,} steps each; those after the first bring no new rows"
    error = show_share(backtest_error)
    return "Self-test", f"{error} off, forecasting the trace's second half from its first quarter"


def _hit_range(point: CurvePoint, uses: int) -> str:
    ends = point["unique_misses_high"], point["unique_misses_low"]
    return " to ".join(show_share(complement(misses, uses)) for misses in ends)


def _marked(point: CurvePoint, text: str) -> str:
    return f"~{text}" if point["approximate"] else text


def _table_row(table: TableFigures) -> dict[str, str]:
    return {
        "Table": table["name"],
        "Lookups": f"{table['lookups']:,}",
        "Rows": f"{table['distinct_rows']:,}",
        "Height": f"{'' if table['height_declared'] else '~'}{table['height']:,}",
        "Pooling": show_number(table["pooling_factor"]),
        "A step": show_number(table["distinct_rows_per_step"]),
        "Top 1%": show_share(table["hottest_1pct_share"]),
        "Seen once": f"{table['rows_seen_once']:,}",
        "New rows": show_share(table["new_row_rate"]),
        "Drift": show_share(table["hot_set_drift"]),
    }

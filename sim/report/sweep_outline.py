"""The outline of a sweep: a row for each run."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sim import totals
from sim.model.ranking import misses_a_step, step_ms
from sim.report.outline import Fact, Facts, Grid, Outline, Section, grid
from sim.report.run_outline import basis_of, further_sections, placement_facts, run_outline
from sim.report.trace_outline import trace_facts
from sim.results.runs import Result, Run
from sim.support.units import listing, show_bytes, show_days, show_ms, show_number, show_share
from sim.wording.settings import SETTINGS, Setting, label, use_of_rows, varied
from sim.wording.sweep import sweep_scope, sweep_verdict
from ssdcache.stats.metrics import METRICS

_Done = list[tuple[int, Run]]
# For each grid of the details: each header, and the total under it.
_DETAILS = {
    "Hits and misses, in a mean step": {
        "Lookup hits": "lookup_hit_rate",
        "First uses": "cold_misses",
        "No room in L1": "conflict_unique_misses",
        "Rows read": "rows_read",
        "Rows written": "rows_written",
        "Over belady": "misses_over_belady",
    },
    "Time and prefetching, in a mean step": {
        "Speed kept": "offload_efficiency",
        "Ceiling": "efficiency_ceiling",
        "Waiting": "stall_ms",
        "Late steps": "late_steps",
        "Rows in flight": "pinned_rows",
        "Useful guesses": "useful_prefetches",
        "Wasted guesses": "wasted_prefetches",
    },
}


def result_outline(result: Result, details: bool, each_run: bool = True) -> Outline:
    """Without `each_run`, the details of a sweep are only those that compare its runs."""
    outline = (
        run_outline(result.trace, result.runs[0], details)
        if len(result.runs) == 1
        else _sweep_outline(result, details, details and each_run)
    )
    if details and result.runs[0].config.place:
        outline.sections.append(placement_grid(result.placement_map))
    return outline


def placement_grid(resolved: list[dict[str, Any]]) -> Grid:
    rows = [
        [
            entry["operation"],
            f"{show_bytes(entry['from_bytes'])} "
            + (f"to {show_bytes(entry['to_bytes'])}" if entry["to_bytes"] else "and up"),
            ", ".join(f"{tier} ({float(score):g})" for tier, score in entry["tiers"].items())
            or "none",
        ]
        for entry in resolved
    ]
    return Grid("Placement", ["Operation", "Table size", "Tier, then fallbacks"], rows, 3)


def _sweep_outline(result: Result, details: bool, each_run: bool) -> Outline:
    done = [(number, run) for number, run in enumerate(result.runs) if not run.error]
    settings = varied(result.runs) or [SETTINGS["policy"]]
    facts = trace_facts(result.trace, brief=not details)
    facts += [_in_common(done, settings)]
    own = [list(placement_facts(run)) for _, run in done]
    facts += [fact for fact in own[0] if all(fact in others for others in own)]
    if "Ranks" not in dict(facts) and any(run.config.ranks > 1 for _, run in done):
        facts.append(("Ranks", "L1, L2 and HBM are one rank's, and DRAM and drives one host's"))
    sections: list[Section] = [Facts("", facts), _runs(done, settings)]
    if any(run.ranges.keys() - {"prefetch_duration_ms"} for _, run in done):
        any_forecast = any(run.forecast for _, run in done)
        sections.append(grid("Ranges", (_ranges(*each, any_forecast) for each in done)))
    if details:
        sections += _details(result, done, settings)
    for number, run in done:
        for section in further_sections(run, each_run):
            if each_run or section.title:
                sections.append(section._replace(title=f"Run {number}. {section.title}"))
    failures = [
        f"Run {n} ({label(run, settings)}) failed: {run.error}"
        for n, run in enumerate(result.runs)
        if run.error
    ]
    runs = [run for _, run in done]
    basis, opening = basis_of(runs, details), sweep_scope(runs)
    verdict = " ".join([opening, *sweep_verdict(result)]).lstrip()
    return Outline(verdict, sections, failures + _warnings(done), basis, scope=opening)


def _in_common(done: _Done, settings: Sequence[Setting]) -> Fact:
    first = done[0][1]
    names = ["stack", "policy", "prefetch", "cache_rows"]
    names += ["device"] if first.config.drives else []
    fixed = [SETTINGS[name] for name in names if first.config[name]]
    sizes = sorted({run.config.row_bytes for _, run in done})
    rows = f"rows of {' or '.join(f'{size:,}' for size in sizes)} B, "
    rows += " or ".join(dict.fromkeys(use_of_rows(run.config) for _, run in done))
    shared = label(first, (setting for setting in fixed if setting not in settings))
    return "All runs", f"{shared}; {rows}".removeprefix("; ")


def _runs(done: _Done, settings: Sequence[Setting]) -> Grid:
    runs = [run for _, run in done]
    columns: dict[str, Callable[[Run], str]] = {
        "Hit rate": lambda run: show_share(run.totals.hit_rate),
        "Step takes": lambda run: show_ms(step_ms(run)),
        "HBM": lambda run: show_bytes(run.totals.hbm_bytes),
    }
    if len({run.totals.dram_bytes for run in runs}) > 1:
        columns["DRAM"] = lambda run: show_bytes(run.totals.dram_bytes)
    if any(run.totals.ssd_life_days for run in runs):
        columns["Drive life"] = lambda run: show_days(run.totals.ssd_life_days)
    if any(run.config.l2_rows or run.totals.speculative_reads for run in runs):
        columns["Reads/step"] = lambda run: show_number(run.totals.rows_read / run.totals.steps)
    else:
        columns["Misses/step"] = lambda run: show_number(misses_a_step(run))
    if any(run.fbgemm_lacks for run in runs):
        columns["In FBGEMM"] = lambda run: "no" if run.fbgemm_lacks else "yes"
    rows = (
        {"Run": str(number)}
        | {header: cell for setting in settings for header, cell in setting.cells(run).items()}
        | {header: cell(run) for header, cell in columns.items()}
        for number, run in done
    )
    return grid("", rows, 1 + sum(setting.cell is str for setting in settings))


def _details(result: Result, done: _Done, settings: Sequence[Setting]) -> Iterator[Section]:
    for title, columns in _DETAILS.items():
        shown = {h: key for h, key in columns.items() if any(run.totals[key] for _, run in done)}
        rows = [
            [str(number), *(_for_a_step(run, key, run.totals[key]) for key in shown.values())]
            for number, run in done
        ]
        if shown:
            yield Grid(title, ["Run", *shown], rows)
    if knees := list(_knees(result, settings)):
        yield Facts("The knee: a deeper lookahead gains less than 0.01 of speed", knees)


def _for_a_step(run: Run, name: str, total: float | None) -> str:
    is_sum = name in METRICS and not METRICS[name].gauge
    return totals.show(name, total / run.totals.steps if total and is_sum else total)


def _ranges(number: int, run: Run, any_forecast: bool) -> dict[str, str]:
    names = {
        "Hit rate": "hit_rate",
        "Misses/step": "unique_misses",
        "Speed kept": "offload_efficiency",
    }
    row = {"Run": str(number)}
    for header, name in names.items():
        ends = (_for_a_step(run, name, end) for end in run.range_of(name) or [run.totals[name]])
        row[header] = " to ".join(dict.fromkeys(ends))
    if any_forecast:
        fills = run.extrapolation.fills_at_step if run.extrapolation else None
        row["L1 fills at"] = show_number(fills)
        row["Self-test error"] = show_share(run.forecast.backtest_error if run.forecast else None)
    return row


def _knees(result: Result, settings: Sequence[Setting]) -> Iterator[Fact]:
    others = [setting for setting in settings if setting.key != "prefetch"]
    for knee in result.knees:
        run = result.runs[knee.run]
        deepest = ", the deepest tried" if knee.depth == knee.depths[-1] else ""
        yield (
            label(run, others) or run.config.policy,
            f"{run.config.prefetch} (run {knee.run}){deepest}",
        )


def kind_of(warning: str) -> str:
    """Without its figures."""
    return "".join(filter(str.isalpha, warning))


def _warnings(done: _Done) -> list[str]:
    """Warnings that differ only in their figures are shown once, with the first run's."""
    kinds: dict[str, list[tuple[int, str]]] = {}
    for number, run in done:
        for warning in run.warnings:
            kinds.setdefault(kind_of(warning), []).append((number, warning))
    lines = []
    for cases in kinds.values():
        number, warning = cases[0]
        if len(cases) == len(done) and len({text for _, text in cases}) == 1:
            lines.append(warning)
        elif len(cases) == 1:
            lines.append(f"Run {number}: {warning}")
        else:
            others = listing((str(n) for n, _ in cases[1:]), 5)
            lines.append(f"Run {number}, and likewise {others}: {warning}")
    return lines

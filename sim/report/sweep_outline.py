"""The outline of a sweep: a row for each run."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sim import totals
from sim.model.advice import memory_in_words
from sim.model.ranking import KEEPS_UP, best_value, is_ideal
from sim.model.scope import forecast_hint, range_of, scope
from sim.report.breakdowns import breakdowns
from sim.report.estimate_facts import estimate_sections
from sim.report.outline import Facts, Grid, Outline, Section
from sim.report.run_outline import basis_of, l1_forms, placement_facts, run_outline
from sim.report.trace_outline import trace_facts
from sim.results import Result, Run
from sim.support.units import show_bytes, show_ms, show_number, show_share

_Column = tuple[str, str, Callable[[Any], str]]
_COUNT = "{:,}".format
_SETTINGS: list[_Column] = [
    ("Stack", "stack", str),
    ("Policy", "policy", str),
    ("Prefetch", "prefetch", str),
    ("Device", "device", str),
    ("L1 rows", "cache_rows", _COUNT),
    ("L2 rows", "l2_rows", _COUNT),
    ("Drives", "drives", _COUNT),
    ("Step", "step_time_ms", show_ms),
]
# Each header, and the total under it.
_CACHING = [
    ("Row hits", "hit_rate"),
    ("Lookup hits", "lookup_hit_rate"),
    ("Cold misses", "cold_misses"),
    ("Conflict misses", "conflict_unique_misses"),
    ("Rows read", "rows_read"),
    ("Rows written", "rows_written"),
    ("Over belady", "misses_over_belady"),
]
_COSTS = [
    ("Speed kept", "offload_efficiency"),
    ("Stall", "stall_ms"),
    ("Late steps", "late_steps"),
    ("HBM", "hbm_bytes"),
    ("DRAM", "dram_bytes"),
    ("Drive life", "ssd_life_days"),
]
_PREFETCHING = [
    ("Peak pinned", "pinned_rows"),
    ("Useful prefetches", "useful_prefetches"),
    ("Wasted prefetches", "wasted_prefetches"),
]


def result_outline(result: Result, details: bool) -> Outline:
    outline = (
        run_outline(result.trace, result.runs[0], details)
        if len(result.runs) == 1
        else _sweep_outline(result, details)
    )
    if details and result.runs[0].config.place:
        outline.sections.append(placement_grid(result.details.placement_map))
    return outline


def varied(runs: Sequence[Run]) -> list[_Column]:
    return [column for column in _SETTINGS if len({run.config[column[1]] for run in runs}) > 1]


def label(run: Run, columns: Sequence[_Column]) -> str:
    words = {"cache_rows": "{} rows", "l2_rows": "L2 {}", "drives": "{} drives"}
    return ", ".join(words.get(key, "{}").format(show(run.config[key])) for _, key, show in columns)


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


def _sweep_outline(result: Result, details: bool) -> Outline:
    trace, runs = result.trace, result.runs
    done = [(number, run) for number, run in enumerate(runs) if not run.error]
    settings, first = varied(runs) or _SETTINGS[1:2], done[0][1]
    fixed = [column for column in _SETTINGS[:3] if column not in settings]
    facts = trace_facts(trace)
    sizes = {run.config.cache_rows: l1_forms(run, trace) for _, run in done}
    facts += [("" if at else "L1", sizes[rows]) for at, rows in enumerate(sorted(sizes))]
    facts.append(
        (
            "All runs",
            ", ".join(
                filter(
                    None,
                    [
                        label(first, fixed),
                        " or ".join(
                            f"{size:,}" for size in sorted({r.config.row_bytes for _, r in done})
                        )
                        + " B rows",
                        first.config.optimizer,
                        first.config.mode,
                    ],
                )
            ),
        )
    )
    facts += placement_facts(first)

    def grid(title: str, columns: list[tuple[str, str]]) -> Grid:
        shown = [
            column
            for column in columns
            if any(run.totals[column[1]] is not None for _, run in done)
        ]
        rows = [
            [
                str(number),
                *(show(run.config[key]) for _, key, show in settings),
                *(totals.show(key, run.totals[key]) for _, key in shown),
            ]
            for number, run in done
        ]
        words = sum(show is str for _, _, show in settings)
        return Grid(
            title, ["Run", *(column[0] for column in settings), *dict(shown)], rows, 1 + words
        )

    prefetching = _PREFETCHING[
        : 3
        if any(run.totals.speculative_reads for _, run in done)
        else int(_SETTINGS[2] in settings)
    ]
    costs = grid("Time and cost", _COSTS + prefetching)
    costs.headers.append("FBGEMM today")
    for row, (_, run) in zip(costs.rows, done, strict=True):
        row.append("no" if run.details.fbgemm_lacks else "yes")
    sections: list[Section] = [Facts("", facts), grid("Reads avoided", _CACHING), costs]
    if any(any(estimate_sections(run)) for _, run in done):
        sections.append(_ranges(done))
    if knees := list(_knees(result, settings)):
        sections.append(Facts("The knee: a deeper lookahead gains less than 0.01 of speed", knees))
    for number, run in done:
        for section in breakdowns(run, details):
            sections.append(section._replace(title=f"Run {number}. {section.title}"))
    failures = [
        f"Run {n} ({label(run, settings)}) failed: {run.error}"
        for n, run in enumerate(runs)
        if run.error
    ]
    stacks = {run.config.stack: run.details.basis.get("stack") for _, run in done}
    others = [f"{name}: {basis}" for name, basis in list(stacks.items())[1:] if basis]
    basis = " ".join([f"{first.config.stack}:"] * bool(others) + [basis_of(first), *others])
    return Outline(_verdict(done, settings), sections, failures + _warnings(done), basis)


def _verdict(done: list[tuple[int, Run]], settings: list[_Column]) -> str:
    numbers = {run: number for number, run in done}
    run = min(
        numbers,
        key=lambda r: (
            is_ideal(r),
            r.totals.rows_read + r.totals.dram_reads,
            r.totals.memory_share,
        ),
    )
    verdict = (
        f"Run {numbers[run]} ({label(run, settings)}) fetches the fewest rows, and hits "
        f"{show_share(run.totals.hit_rate)} of rows."
    )
    timed = [run for run in numbers if run.totals.offload_efficiency is not None]
    if timed:
        run = best_value(timed)
        which = (
            "is the smallest that keeps up"
            if run.totals.offload_efficiency >= KEEPS_UP
            else "is the fastest"
        )
        verdict += (
            f" Run {numbers[run]} ({label(run, settings)}) {which}: "
            f"{show_share(run.totals.offload_efficiency)} of "
            f"in-memory speed with {memory_in_words(run.totals, run.details)}."
        )
    # The runs differ in whether they are too short, and agree on the rest of their scope.
    first = done[0][1]
    opening = scope({"too_short": False}, first.details, first.config.step_time_ms)
    if len({run.config.job_steps for run in numbers}) > 1:
        opening = "Each run is of the whole job, at its own step time."
    if short := sum(run.totals.too_short for run in numbers):
        which = f"{short:,} of the {len(numbers):,} runs"
        opening = f"The trace is too short for {which}. {forecast_hint(first.details)} {opening}"
    return f"{opening.strip()} {verdict}".lstrip()


def _ranges(done: list[tuple[int, Run]]) -> Grid:
    names = {"Row hits": "hit_rate", "Misses": "unique_misses", "Speed kept": "offload_efficiency"}

    def ends(run: Run, name: str) -> str:
        return " to ".join(
            dict.fromkeys(totals.show(name, end) for end in range_of(run.details, name) or [None])
        )

    rows = [[str(number), *(ends(run, name) for name in names.values())] for number, run in done]
    grid = Grid("Ranges", ["Run", *names], rows)
    if "forecast" in done[0][1].details:
        grid.headers.extend(["L1 fills at step", "Backtest error"])
        for row, (_, run) in zip(rows, done, strict=True):
            forecast = run.details.forecast
            row += [
                show_number(forecast.get("fills_at_step")),
                show_share(forecast["backtest_error"]),
            ]
    return grid


def _knees(result: Result, settings: list[_Column]) -> Iterator[tuple[str, str]]:
    others = [column for column in settings if column[1] != "prefetch"]
    for knee in result.details.knees:
        run = result.runs[knee["run"]]
        deepest = ", the deepest tried" if knee["depth"] == knee["depths"][-1] else ""
        yield (
            label(run, others) or run.config.policy,
            f"{run.config.prefetch} (run {knee['run']}){deepest}",
        )


def _warnings(done: list[tuple[int, Run]]) -> list[str]:
    """Warnings that differ only in their figures are shown once, with the first run's."""
    kinds: dict[str, list[tuple[int, str]]] = {}
    for number, run in done:
        for warning in run.warnings:
            kinds.setdefault("".join(filter(str.isalpha, warning)), []).append((number, warning))
    lines = []
    for cases in kinds.values():
        (number, warning), others = cases[0], ", ".join(str(number) for number, _ in cases[1:])
        if len(cases) == len(done) and len({text for _, text in cases}) == 1:
            lines.append(warning)
        else:
            others = "every other run" if len(cases) == len(done) > 1 else others
            lines.append(f"Run {number}: {warning}" + (f" Likewise {others}." if others else ""))
    return lines

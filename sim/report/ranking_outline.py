"""The outline of a ranking: a line for each scheme, and the ceiling last."""

from collections.abc import Iterator

from sim.model.ranking import moved_a_step, speed_kept
from sim.report.outline import Code, Fact, Facts, Grid, Outline, Section, grid, without_blanks
from sim.report.run_outline import basis_of, placement_facts
from sim.report.sweep_outline import kind_of
from sim.report.trace_outline import trace_facts
from sim.results.ranking import Ranking
from sim.results.runs import Run
from sim.support.units import show_bytes, show_days, show_number, show_share, show_size
from sim.wording.ranking import failures, name_of, scheme_name
from sim.wording.settings import use_of_rows


def ranking_outline(ranking: Ranking, details: bool) -> Outline:
    runs = [run for run in ranking.runs if not run.error]
    facts = [*trace_facts(ranking.trace, brief=not details), *_in_common(ranking, runs)]
    sections: list[Section] = [_lines(ranking, runs), Facts("", list(_key(ranking, runs)))]
    sections.append(Code("To run the best", list(_settings(ranking))))
    if details:
        sections.append(without_blanks(grid("Memory and misses", map(_breakdown, runs))))
    sections.append(Facts("", facts))
    warnings = [*failures(ranking.runs), *_warnings(ranking, runs)]
    return Outline(
        ranking.verdict, sections, warnings, basis_of(runs, details), scope=ranking.scope
    )


def labelled(ranking: Ranking, run: Run) -> str:
    return name_of(run) + (" (baseline)" if run is ranking.runs[ranking.baseline] else "")


def _lines(ranking: Ranking, runs: list[Run]) -> Grid:
    baseline, ceiling = ranking.runs[ranking.baseline], ranking.ceiling
    has_range = any(speed_kept(run) < run.totals.offload_efficiency for run in runs)

    def line(run: Run) -> dict[str, str]:
        (reads, writes), ahead = moved_a_step(run), run.config.steps_ahead
        cells = {
            "Scheme": labelled(ranking, run),
            "Runs in": ", ".join(name.partition("/")[0] for name in run.config.software) or "-",
            "Speed": show_share(run.totals.offload_efficiency),
            "At worst": show_share(speed_kept(run)) if has_range else "",
            "Reads": show_number(reads),
            "Writes": show_number(writes),
            "Life": show_days(run.totals.ssd_life_days) if run.config.drives else "",
            "Memory": show_bytes(run.totals.scheme_bytes),
            "Sees": "all" if ahead is None else f"{ahead:,}",
        }
        return {header: cell for header, cell in cells.items() if cell}

    lines = list(map(line, runs))
    last = {
        "Scheme": "ceiling",
        "Speed": show_share(ceiling.efficiency),
        "Reads": show_number(ceiling.rows_read / baseline.totals.steps)
        if baseline.config.drives
        else "",
        "Memory": show_bytes(baseline.totals.scheme_bytes),
        "Sees": "all",
    }
    return grid("", [*lines, dict.fromkeys(lines[0], "") | last], 2)._replace(shortest_text=16)


def _key(ranking: Ranking, runs: list[Run]) -> Iterator[Fact]:
    baseline = ranking.runs[ranking.baseline]
    where = "the drive" if baseline.config.drives else "host memory"
    yield "Scheme", "a policy + a prefetcher, which is lookahead:1 unless it is named"
    yield "Speed", "the share of in-memory speed; within 1%, fewer reads and writes rank first"
    yield "Reads", f"rows in a mean step, from {where}; likewise writes"
    yield "Sees", "how many steps ahead it must know the IDs"
    memory = "L1, overflow rows and bookkeeping: at most what the baseline takes with an L1 of "
    memory += show_size(baseline.config.l1_bytes, baseline.config.cache_rows)
    if ids := max(run.memory["dram"].get("coming_ids_bytes", 0) for run in runs):
        memory += f"; the batches in view also take up to {show_bytes(ids)} on the host"
    yield "Memory", memory
    if baseline.config.drives and not all(run.totals.ssd_life_days for run in runs):
        yield (
            "Life",
            "of a drive; n/a if nothing is written, no rating is known, or the trace is too short",
        )
    if left_out := [
        f"{scheme_name(each.policy, each.prefetch)} ({show_bytes(each.scheme_bytes)})"
        for each in ranking.left_out
    ]:
        yield "Too large", ", ".join(left_out)


def _in_common(ranking: Ranking, runs: list[Run]) -> Iterator[Fact]:
    config = ranking.runs[ranking.baseline].config
    drives = f" on {config.drives} x {config.device}" if config.drives else ""
    l2_size = show_size(config.l2_rows * config.row_bytes, config.l2_rows)
    l2 = f", behind an L2 of {l2_size}" if config.l2_rows else ""
    used = use_of_rows(config)
    yield "All runs", f"{config.stack}{drives}{l2}; rows of up to {config.row_bytes:,} B, {used}"
    yield from placement_facts(runs[0])


def _breakdown(run: Run) -> dict[str, str]:
    hbm, dram = run.memory["hbm"], run.memory["dram"]
    return {
        "Scheme": name_of(run),
        "L1": show_bytes(run.config.l1_bytes),
        "L1 rows": f"{run.config.cache_rows:,}",
        "Overflow": show_bytes(hbm.get("pad_bytes", 0) + dram.get("pad_bytes", 0)),
        "Bookkeeping": show_bytes(hbm.get("bookkeeping_bytes", 0)),
        "On the host": show_bytes(dram.get("coming_ids_bytes", 0)),
        "Hit rate": show_share(run.totals.hit_rate),
        "Late steps": f"{run.totals.late_steps:,}",
    }


def _settings(ranking: Ranking) -> Iterator[str]:
    config = ranking.runs[ranking.best].config
    yield f"{ranking.best_flags}    # with simulate"
    if config.stack == "ssdcache" and "ssdcache" in config.software:
        arguments = (f"{name}={config[name]!r}" for name in ("cache_rows", "policy", "prefetch"))
        yield f"{', '.join(arguments)}    # in EmbeddingCache or a PyTorch module"


def _warnings(ranking: Ranking, runs: list[Run]) -> Iterator[str]:
    """Only of the runs that the user will look at, and each kind once."""
    seen = set()
    for run in (runs[at] for at in [ranking.baseline, ranking.best, *ranking.joined]):
        for warning in run.warnings:
            if kind_of(warning) not in seen:
                seen.add(kind_of(warning))
                everywhere = all(warning in other.warnings for other in runs)
                plain = everywhere or warning.startswith(name_of(run))
                yield warning if plain else f"{labelled(ranking, run)}: {warning}"

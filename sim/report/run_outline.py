"""The outline of one run: about thirty lines, unless the details are asked for."""

from collections.abc import Iterator, Sequence

from sim.model.ranking import KEEPS_UP, speed_kept, step_ms
from sim.report.breakdowns import breakdowns, prediction_grid
from sim.report.detail_facts import a_step, detail_facts, typical
from sim.report.estimate_facts import estimate_facts, range_facts
from sim.report.outline import Fact, Facts, Outline, Section
from sim.report.trace_outline import size_forms, trace_facts
from sim.results.runs import Run
from sim.support.units import (
    counted,
    listing,
    show_bytes,
    show_days,
    show_ms,
    show_number,
    show_rate,
    show_share,
)
from sim.traces.trace import Trace
from sim.wording.scope import with_range

# The least sure comes last, and is what a sweep says.
_COUNTERS = {
    "exact": "Counters are exact",
    "sampled": "Counters are estimated, with bursts smoothed",
    "forecast": "Counters are forecast",
}


def run_outline(trace: Trace, run: Run, details: bool) -> Outline:
    sections: list[Section] = [
        Facts("", [*trace_facts(trace, brief=not details), *setup_facts(trace, run)]),
        Facts("", list(result_facts(run))),
        *further_sections(run, details),
    ]
    basis = basis_of([run], details)
    return Outline(run.verdict, sections, run.warnings, basis, scope=run.scope)


def further_sections(run: Run, details: bool) -> Iterator[Section]:
    if estimates := list(estimate_facts(run)):
        yield Facts("", estimates)
    if run.replay and run.replay.prediction:
        yield prediction_grid(run.replay)
    if details:
        yield Facts("Details", list(detail_facts(run)))
        if ranges := list(range_facts(run)):
            yield Facts("Ranges", ranges)
        yield from breakdowns(run)


def basis_of(runs: Sequence[Run], details: bool) -> str:
    run = runs[0]
    config = run.config
    if run.replay:
        sentences = ["Counters and times are measured on this host."]
        sentences += dict.fromkeys(each.basis.stack for each in runs if each.basis.stack)
        if any(each.totals.drive_utilisation is not None for each in runs):
            sentences.append("The drives' load and life are predicted from those counters.")
        if any(each.totals.timeline_stall_ms is not None for each in runs):
            sentences.append(
                "This host's lookup and update overran the step time, so the speed is what the "
                "measured reads and writes would allow in a step of the right length."
            )
        if config.verify:
            sentences.append("The times include the checks of --verify.")
    else:
        sources = dict.fromkeys(r.basis.times.removeprefix("predicted: ") for r in runs)
        counters = max((each.basis.counters for each in runs), key=list(_COUNTERS).index)
        sentences = [
            f"{_COUNTERS[counters]}. Times are predicted ({'; '.join(sources)}), "
            "and not validated against FBGEMM on a GPU."
        ]
        stacks = {each.config.stack: each.basis.stack or "" for each in runs}
        for name, text in stacks.items():
            opening = text[0].lower() if text[1].islower() else text[0]  # but not the L of L1
            sentences.append(f"In the stack {name}, {opening}{text[1:]}")
        overlaps = dict.fromkeys(each.basis.overlap for each in runs if each.basis.overlap)
        sentences += [each for each in overlaps if len(runs) > 1 or each not in run.verdict]
    if config.step_time_basis != "given":
        hint = "; set yours with --step-time" if config.step_time_basis == "assumed" else ""
        sentences.append(f"The step time is {config.step_time_basis}{hint}.")
    return " ".join(sentences if details else [*sentences, "--details shows more."])


def setup_facts(trace: Trace, run: Run) -> Iterator[Fact]:
    config, caches = run.config, run.caches
    count = run.replay.replayed.job_caches if run.replay else len(caches)
    several = f", in {counted(count, 'cache')}" if count > config.ranks else ""
    yield "Setup", f"{config.stack}{several}; policy {config.policy}, prefetch {config.prefetch}"
    widths = {cache.row_bytes for cache in caches}
    mixed = len(widths | {config.row_bytes} if run.replay else widths) > 1
    if mixed:
        sizes = (f"{c.cache_rows:,} x {c.row_bytes:,} B" for c in caches)
        yield "L1", f"{show_bytes(config.l1_bytes)}, with caches of {listing(sizes, 4)}"
    elif caches:
        yield "L1", size_forms(config.cache_rows, config.l1_bytes, trace)
    if config.l2_rows:
        yield "L2", size_forms(config.l2_rows, config.l2_rows * config.row_bytes, trace)
    rows = f"{'up to ' if mixed else ''}{config.row_bytes:,} B ({config.dim} x {config.dtype}), "
    rows += f"trained with {config.optimizer}" if config.mode == "train" else "never updated"
    if config.drives and config.init == "lazy":
        rows += "; a row's first use costs no read"
    if run.totals.padding_share:
        rows += f"; mixed dims make {show_share(run.totals.padding_share)} of their bytes padding"
    yield "Rows", rows
    yield from placement_facts(run)


def placement_facts(run: Run) -> Iterator[Fact]:
    config = run.config
    tiers: dict[str, list[str]] = {}
    for table, tier in config.placement.items():
        tiers.setdefault(tier, []).append(table)
    if config.place or len(tiers) > 1:
        yield "Tiers", "; ".join(f"{tier}: {listing(tables, 8)}" for tier, tables in tiers.items())
    if config.ranks > 1:
        yield (
            "Ranks",
            f"{config.ranks}, with {config.ranks_per_host} on a host, sharded by "
            f"{config.sharding}; L1, L2 and HBM are one rank's",
        )


def result_facts(run: Run) -> Iterator[Fact]:
    totals, config = run.totals, run.config
    hits = f"{with_range(run, 'hit_rate')} of each step's distinct rows, "
    hits += f"{show_share(totals.lookup_hit_rate)} of lookups"
    if config.l2_rows:
        hits += f"; L2 has {show_share(totals.l2_hit_rate)} of the rest"
    yield "Hits", hits
    misses = f"{with_range(run, 'unique_misses', totals.steps)} a step, "
    misses += f"over {counted(totals.steps, 'step')}"
    if totals.conflict_unique_misses > 0.01 * totals.unique_misses:
        share = show_share(totals.conflict_unique_misses / totals.unique_misses)
        misses += f"; {share} are conflict misses"
    yield "Misses", misses
    moved = {"rows_read": "read", "rows_written": "written"}
    moved = moved if config.drives else {"insertions": "loaded", "evictions": "written back"}
    yield (
        "Mean step" if run.extrapolation else "Median step",
        f"{typical(run, 'requested_indices')} lookups of {typical(run, 'unique_indices')} rows: "
        f"{typical(run, 'unique_misses')} miss, "
        + ", ".join(f"{typical(run, name)} {verb}" for name, verb in moved.items()),
    )
    if totals.speculative_reads:
        yield (
            "Guessed rows",
            f"{a_step(run, totals.speculative_reads)} read a step: "
            f"{a_step(run, totals.useful_prefetches)} useful, "
            f"{a_step(run, totals.wasted_prefetches)} wasted",
        )
    speed = f"{show_ms(step_ms(run))} a step"
    if (totals.offload_efficiency or 0) < KEEPS_UP:
        speed += f", and {counted(totals.late_steps, 'late step')}"
    if totals.offload_efficiency is not None:
        speed = f"{with_range(run, 'offload_efficiency')} of in-memory speed: {speed}"
    if (totals.efficiency_ceiling or 1) < KEEPS_UP:
        speed += f"; no scheme keeps more than {show_share(totals.efficiency_ceiling)}"
    yield "Speed", speed
    if totals.limited_by == "link" and speed_kept(run) < KEEPS_UP:
        yield "Link", f"{show_rate(config.link_bytes_per_second)} to each GPU; --link sets it"
    yield from _drive_facts(run) if config.drives else ()
    yield "Memory", _memory(run)
    if run.replay and (checked := run.replay.verified):
        yield (
            "Verified",
            f"{checked.lookups:,} lookups, and {checked.rows:,} rows after reopening",
        )


def _drive_facts(run: Run) -> Iterator[Fact]:
    totals, config = run.totals, run.config
    if run.replay:
        store = run.replay.store
        how = "direct IO" if store.settings.direct_io else "the page cache"
        times = {verb: totals[f"{verb}_us_per_row"] for verb in ("read", "write")}
        measured = [f"{show_number(us)} us to {verb} a row" for verb, us in times.items() if us]
        if share := totals.memtable_hit_rate:
            measured.append(f"{show_share(share)} of reads served by memtables")
        yield "Store", ", ".join([f"RocksDB on {store.file_system} with {how}", *measured])
    if totals.drive_utilisation is not None:
        depths = [cache.reads_in_flight for cache in run.caches if cache.reads_in_flight]
        in_flight = f", with {counted(max(depths), 'read')} in flight" if depths else ""
        where = " on each host" if config.ranks > 1 else ""
        yield (
            "Drives",
            f"{config.drives} x {config.device}{where}{in_flight}; "
            f"busy for {show_share(totals.drive_utilisation)} of the step time",
        )
    if ends := run.range_of("prefetch_duration_ms"):
        mean, low, high = (
            show_ms(ms / totals.steps) for ms in (totals.prefetch_duration_ms, *ends)
        )
        yield "Prefetch", f"{mean} in the mean; four replays in five would take {low} to {high}"
    if totals.written_bytes_per_day is not None:
        wear = f"{show_bytes(totals.written_bytes_per_day, decimal=True)} of rows written a day"
        if totals.ssd_life_days is not None:
            life, low, high = (
                show_days(totals[f"ssd_life_days{e}"]) for e in ("", "_low", "_high")
            )
            wear += f"; a drive lasts {life}"
            if low != high:
                span = f"{low} to {high} at other write amplifications"
                wear += f" (at best {high})" if low == life else f" ({span})"
        yield "Wear", wear


def _memory(run: Run) -> str:
    totals = run.totals
    if run.replay:
        sizes = f"{show_bytes(totals.cache_bytes)} of cache"
    else:
        sizes = f"{show_bytes(totals.hbm_bytes)} of HBM, {show_bytes(totals.dram_bytes)} of DRAM"
        sizes += " a host" if run.config.ranks > 1 else ""
    share, whole = totals.full_memory_share, "the full tables"
    if share is None:
        share, whole = totals.memory_share, f"the {'job' if run.extrapolation else 'trace'}'s rows"
    apart = "RocksDB aside, " if run.config.drives else ""
    if run.replay:
        apart = "with all other memory, "
    return f"{sizes}; {apart}that is {show_share(share)} of the size of {whole}"

"""The outline of one run."""

from collections.abc import Iterator

from sim.report.breakdowns import breakdowns
from sim.report.estimate_facts import estimate_sections, is_forecast
from sim.report.outline import Facts, Outline, Section
from sim.report.trace_outline import size_forms, trace_facts
from sim.results import Run, distribution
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
from sim.totals import show
from sim.traces.trace import Trace

_COMPONENTS = {
    "l1_bytes": "L1",
    "tags_bytes": "tags",
    "pad_bytes": "pad",
    "hbm_tables_bytes": "resident tables",
    "eviction_buffers_bytes": "eviction buffers",
    "l2_bytes": "L2",
    "dram_tables_bytes": "tables",
    "memtables_bytes": "memtables",
    "optimizer_state_bytes": "optimizer state",
    "table_map_bytes": "row-to-table map",
    "lfu_counts_bytes": "LFU counts",
    "index_and_filter_bytes": "index and filters",
}
_MEMORIES = {"hbm": "HBM", "dram": "DRAM", "fbgemm": "In FBGEMM"}
_ESTIMATES = {
    "forecast": "These figures are a forecast. Of the recorded steps that it starts from: ",
    "sampled": "These are estimates from a sample, which smooths bursts. Of a whole trace: ",
}
Fact = tuple[str, str]


def run_outline(trace: Trace, run: Run, details: bool) -> Outline:
    sections: list[Section] = [
        Facts("", [*trace_facts(trace), *setup_facts(trace, run)]),
        Facts("", list(result_facts(run))),
        *estimate_sections(run),
        *breakdowns(run, details),
    ]
    return Outline(run.verdict, sections, run.warnings, basis_of(run))


def is_replay(run: Run) -> bool:
    return "store" in run.details


def basis_of(run: Run) -> str:
    config = run.config
    step_time = f"The step time of {show_ms(config.step_time_ms)} is {config.step_time_basis}"
    step_time += "; set yours with --step-time." if config.step_time_basis == "assumed" else "."
    if not is_replay(run):
        estimates = _ESTIMATES.get(run.details.basis["counters"], "")
        return (
            f"{estimates}{run.details.basis['stack']} Times are {run.details.basis['times']} "
            f"({config.device}), "
            f"and not validated against FBGEMM on a GPU. {step_time}"
        )
    checks = " Timings include the checks of --verify." if config.verify else ""
    return f"Counters and times are measured on this host. {step_time}{checks}"


def setup_facts(trace: Trace, run: Run) -> Iterator[Fact]:
    config = run.config
    yield (
        "L1",
        f"{l1_forms(run, trace)}; {config.stack}, {config.policy}, {config.prefetch}",
    )
    if config.l2_rows:
        yield "L2", size_forms(config.l2_rows, config.l2_rows * config.row_bytes, trace)
    rows = (
        f"{config.dim} x {config.dtype}, {config.optimizer}, {config.row_bytes:,} B; {config.mode}"
    )
    if len({cache["row_bytes"] for cache in run.details.caches}) > 1:
        rows = f"up to {rows}"
    if config.drives:
        lazy = "lazily initialised, so first touches cost no IO"
        rows += f"; {'preloaded' if config.init == 'preload' else lazy}"
    if is_replay(run):
        store = run.details.store
        rows += (
            f"; {'direct IO' if store['direct_io'] else 'page cache allowed'} on "
            f"{store['file_system']}"
        )
    yield "Rows", rows
    yield from placement_facts(run)


def l1_forms(run: Run, trace: Trace) -> str:
    return size_forms(run.config.cache_rows, run.config.l1_bytes, trace)


def placement_facts(run: Run) -> Iterator[Fact]:
    config = run.config
    tiers: dict[str, list[str]] = {}
    for table, tier in config.placement.items():
        tiers.setdefault(tier, []).append(table)
    if config.place:
        yield "Tiers", "; ".join(f"{tier}: {listing(tables, 8)}" for tier, tables in tiers.items())
    if config.ranks > 1:
        yield (
            "Job",
            (
                f"{config.ranks} ranks, {config.ranks_per_host} a host, "
                f"sharded by {config.sharding}; "
                "cache sizes and HBM are a rank's, and drives and DRAM a host's"
            ),
        )


def result_facts(run: Run, *, sized: bool = False) -> Iterator[Fact]:
    """`sized` is for a run whose drives were chosen, and so need no count of their own."""
    totals = run.totals

    # A forecast has no steps of its own to take a median of.
    kind = "Mean" if is_forecast(run) else "Median"

    def typical(name: str) -> str:
        if is_forecast(run):
            return show(name, totals[name] / totals.steps)
        return show(name, distribution(run.steps[name])["median"])

    hits = (
        f"{show_share(totals.hit_rate)} of distinct rows, "
        f"{show_share(totals.lookup_hit_rate)} of lookups"
    )
    yield (
        "Hits",
        hits
        + (
            f"; L2 serves {show_share(totals.l2_hit_rate)} of the rest"
            if run.config.l2_rows
            else ""
        ),
    )
    misses = (
        f"{totals.unique_misses:,} in {counted(totals.steps, 'step')}: {totals.cold_misses:,} "
        f"cold, {totals.conflict_unique_misses:,} conflict"
    )
    yield "Misses", misses + (f", {totals.bypassed:,} bypassed" if totals.bypassed else "")
    yield (
        f"{kind} step",
        (
            f"{typical('requested_indices')} lookups, {typical('unique_indices')} distinct, "
            f"{typical('unique_misses')} misses; "
            + (
                f"{typical('rows_read')} rows read, {typical('rows_written')} written"
                if run.config.drives
                else f"{typical('insertions')} rows loaded, {typical('evictions')} written back"
            )
        ),
    )
    on_drive = f", read {typical('read_duration_ms')}, write {typical('write_duration_ms')}"
    yield (
        f"{kind} time",
        f"prefetch {typical('prefetch_duration_ms')}{on_drive * bool(run.config.drives)}",
    )
    stall = (
        f"{kind.lower()} {typical('stall_ms')}; {totals.late_steps:,} late steps, "
        f"{show_ms(totals.stall_ms)} in all"
    )
    if totals.get("timeline_stall_ms") is not None:
        stall += f" ({show_ms(totals.timeline_stall_ms)} on the timeline)"
    yield "Stall", stall
    if totals.get("memtable_hits") and not is_replay(run):
        share = show_share(totals.memtable_hits / totals.rows_read)
        yield "Memtables", f"serve {share} of the reads, which spares the drive"
    if totals.speculative_reads:
        yield (
            "Predictions",
            f"{totals.speculative_reads:,} rows read: {totals.useful_prefetches:,} useful, "
            f"{totals.wasted_prefetches:,} wasted",
        )
    yield from _drive_facts(run)
    yield from () if sized else _drives_needed(run)
    yield from _store_facts(run) if is_replay(run) else _memory_facts(run)
    if totals.full_memory_share is not None:
        whose = "job" if is_forecast(run) else "trace"
        of_trace = f"{show_share(totals.memory_share)} of the {whose}'s rows, "
        yield (
            "Memory share",
            f"{of_trace * (totals.memory_share <= 1)}"
            f"{show_share(totals.full_memory_share)} of the full tables",
        )


def components(parts: dict[str, int]) -> dict[str, int]:
    return {_COMPONENTS[name]: size for name, size in parts.items() if size}


def _drive_facts(run: Run) -> Iterator[Fact]:
    totals, config = run.totals, run.config
    if totals.reads_per_second is not None:
        yield (
            "Demand",
            (
                f"{show_number(totals.reads_per_second)} reads/s (p99 "
                f"{show_number(totals.reads_per_second_p99)}); "
                f"read {show_rate(totals.read_bytes_per_second)} (p99 "
                f"{show_rate(totals.read_bytes_per_second_p99)}), "
                f"write {show_rate(totals.written_bytes_per_second)} (p99 "
                f"{show_rate(totals.written_bytes_per_second_p99)})"
            ),
        )
    if totals.drive_utilisation is not None:
        room = (
            f"{show_share(totals.drive_headroom)} headroom"
            if totals.drive_headroom >= 0
            else "saturated"
        )
        binds = "" if is_replay(run) else f"; what binds first: {totals.limited_by or 'nothing'}"
        depths = {cache["reads_in_flight"] for cache in run.details.caches} - {None}
        in_flight = f"{counted(max(depths), 'read')} in flight, " if depths else ""
        yield (
            "Drive",
            f"{config.drives} x {config.device}: {in_flight}"
            f"{show_share(totals.drive_utilisation)} busy, {room}{binds}",
        )
    if totals.written_bytes_per_day is not None:
        wear = f"{show_bytes(totals.written_bytes_per_day, decimal=True)} of rows a day"
        if totals.ssd_life_days is not None:
            factor = totals.wear_factors["write_amplification"]
            wear += (
                f", {show_number(totals.dwpd)} DWPD: lasts {show_days(totals.ssd_life_days)} "
                f"({show_days(totals.ssd_life_days_low)} to "
                f"{show_days(totals.ssd_life_days_high)}) at "
                f"{show_number(factor['value'])}x amplification ({factor['basis']}) and "
                "the rated endurance (assumed)"
            )
        yield "Wear", wear


def _drives_needed(run: Run) -> Iterator[Fact]:
    totals = run.totals
    needs = {need: totals[f"drives_for_{need}"] for need in ("speed", "endurance", "capacity")}
    if any(needs.values()):
        yield (
            "Drives needed",
            ", ".join(f"{count:,} for {need}" for need, count in needs.items() if count),
        )


def _memory_facts(run: Run) -> Iterator[Fact]:
    for name, sizes in run.details.memory.items():
        label, parts = _MEMORIES[name], components(sizes)
        listed = ", ".join(f"{part} {show_bytes(size)}" for part, size in parts.items())
        each = " a rank" if run.config.ranks > 1 else ""
        yield label, f"{show_bytes(sum(parts.values()))}{each}: {listed or 'none'}"
    if run.details.fbgemm_lacks:
        yield "FBGEMM lacks", ", ".join(run.details.fbgemm_lacks)


def _store_facts(run: Run) -> Iterator[Fact]:
    totals, closing = run.totals, run.details.closing_flush
    for label, verb in (("Reads", "read"), ("Writes", "write")):
        if (per_row := totals[f"{verb}_us_per_row"]) is not None:
            amplification = totals[f"{verb}_amplification"]
            fact = (
                f"{show_number(per_row)} us a row, "
                f"{show_rate(totals[f'{verb}_bandwidth_bytes_per_second'])}, "
                f"{show_number(amplification)}x amplification"
            )
            if verb == "read":
                yield label, f"{fact}; {show_share(totals.memtable_hit_rate)} from memtables"
            else:
                yield (
                    label,
                    f"{fact}{'' if totals.store_rewritten else ' so far'}; stalled "
                    f"{show_ms(totals.write_stall_ms)}",
                )
    yield (
        "Memory",
        (
            f"cache {show_bytes(totals.cache_bytes)}, memtables "
            f"{show_bytes(totals.memtable_bytes)}; "
            f"peak {show_bytes(totals.peak_memory_bytes)}, {show_share(totals.peak_memory_share)} "
            "of this host's"
        ),
    )
    elapsed = (
        f"{show_ms(totals.elapsed_ms)}, with {show_ms(closing['duration_ms'])} to flush "
        f"{counted(closing['rows_written'], 'row')} at the end"
    )
    yield "Elapsed", elapsed
    if checked := run.details.verified:
        yield (
            "Verified",
            f"{checked['lookups']:,} lookups, and {checked['rows']:,} rows after "
            "reopening the store",
        )

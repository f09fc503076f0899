"""The figures of a run that only `--details` and the page show."""

from collections.abc import Iterator, Mapping
from typing import Any

from sim.report.outline import Fact
from sim.results.documents import distribution
from sim.results.runs import Run
from sim.results.summary import Figures
from sim.support.units import counted, show_bytes, show_ms, show_number, show_rate, show_share
from sim.totals import show

_COMPONENTS = {
    "l1_bytes": "L1",
    "tags_bytes": "tags",
    "pad_bytes": "overflow rows",
    "bookkeeping_bytes": "the scheme's bookkeeping",
    "coming_ids_bytes": "IDs of coming steps",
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


def typical(run: Run, name: str) -> str:
    """The median step's. A forecast has no steps of its own, so there it is the mean."""
    if run.extrapolation:
        return show(name, run.totals[name] / run.totals.steps)
    return show(name, distribution(run.steps[name])["median"])


def a_step(run: Run, total: float) -> str:
    return show_number(total / run.totals.steps)


def components(parts: dict[str, int]) -> dict[str, int]:
    return {_COMPONENTS[name]: size for name, size in parts.items() if size}


def detail_facts(run: Run) -> Iterator[Fact]:
    totals, kind = run.totals, "Mean" if run.extrapolation else "Median"
    causes = {
        "first uses of a row": totals.cold_misses,
        "found no room in L1": totals.conflict_unique_misses,
        "kept out by the policy or --admit-after": totals.bypassed,
    }
    if listed := [f"{a_step(run, count)} {cause}" for cause, count in causes.items() if count]:
        yield "Of a step's misses", ", ".join(listed)
    times = [verb for verb in ("prefetch", "read", "write") if totals[f"{verb}_duration_ms"]]
    if times:
        yield f"{kind} time", ", ".join(f"{t} {typical(run, f'{t}_duration_ms')}" for t in times)
    stall = f"{show_ms(totals.stall_ms / totals.steps)} in a mean step"
    if (without := totals.get("timeline_stall_ms")) is not None:
        stall += f" ({show_ms(without / totals.steps)} if no step had overrun)"
    if totals.stall_ms or without:
        yield "Waiting", stall
    if totals.memtable_hits and not run.replay:
        share = show_share(totals.memtable_hits / totals.rows_read)
        yield "Memtables", f"serve {share} of the reads, which spares the drive"
    yield from _drive_facts(run)
    yield from _drives_needed(run)
    yield from (
        _store_facts(run.totals, run.replay.closing_flush) if run.replay else _memory_facts(run)
    )


def _drive_facts(run: Run) -> Iterator[Fact]:
    totals = run.totals

    def demand(name: str) -> str:
        return f"{show(name, totals[name])} (p99 {show(name, totals[f'{name}_p99'])})"

    if totals.reads_per_second:
        yield "Reads a second", f"{demand('reads_per_second')}, {demand('read_bytes_per_second')}"
    if totals.written_bytes_per_second:
        yield "Written", demand("written_bytes_per_second")
    if totals.ssd_life_days is not None:
        factor = totals.wear_factors["write_amplification"]
        yield (
            "Endurance",
            f"{show_number(totals.dwpd)} drive writes a day, at a write amplification of "
            f"{show_number(factor['value'])} ({factor['basis']}); the rating is assumed",
        )


def _drives_needed(run: Run) -> Iterator[Fact]:
    totals = run.totals
    needs = {need: totals[f"drives_for_{need}"] for need in ("speed", "endurance", "capacity")}
    if any(needs.values()):
        yield (
            "Drives needed",
            ", ".join(f"{count:,} for {need}" for need, count in needs.items() if count),
        )


def _memory_facts(run: Run) -> Iterator[Fact]:
    for name, sizes in run.memory.items():
        label, parts = name.upper(), components(sizes)
        listed = ", ".join(f"{part} {show_bytes(size)}" for part, size in parts.items())
        each = " a rank" if run.config.ranks > 1 else ""
        if parts:
            yield label, f"{show_bytes(sum(parts.values()))}{each}: {listed}"
    if run.fbgemm_lacks:
        yield "FBGEMM lacks", ", ".join(run.fbgemm_lacks)


def _store_facts(totals: Figures, closing: Mapping[str, Any]) -> Iterator[Fact]:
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

"""What a job waits for, what would help, and how far its log can be believed."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from sim.results.diagnosis import (
    FEW_MISSES,
    FIGURES,
    LIBRARY,
    OF_ROCKSDB,
    SSD,
    USUAL_ROW_US,
    UVM,
    Finding,
    LoggedCache,
    Prediction,
    Wait,
    impossible_rate,
    rate_ceiling,
    reads,
    reads_only_memory,
    us_per_read,
    write_ms,
)
from sim.results.summary import Figures
from sim.support.units import counted, in_words, listing, show_ms, show_number, show_share
from sim.wording.scope import sentences

SWITCH_ON = (
    "To log the counts, set LOG_STATS_EVERY in the module that tune exported. Or give FBGEMM a "
    "stats_reporter_config, with gather_ssd_cache_stats=True or gather_uvm_cache_stats=True, or "
    "give this library reporters=[LoggingReporter()], and log at level INFO."
)
PROFILED_EARLY = (
    "The cache is not yet full, and a row that was never stored costs no drive read, so the "
    "profile may be too fast. Write it again from a longer log."
)
NAMES = {
    "requested_indices": "lookups",
    "unique_indices": "distinct rows",
    "unique_misses": "misses",
    "hit_rate": "hit rate",
    "conflict_unique_misses": "conflict misses",
    "conflict_misses": "lookups that conflict",
    "evictions": "evictions",
    "l2_hit_rate": "L2's hit rate",
    "rows_read": "rows read",
    "rows_written": "rows written",
    "prefetch_duration_ms": "prefetch",
    "read_duration_ms": "reading",
    "write_duration_ms": "writing",
    "write_wait_ms": "reads held up by writes",
    "write_stall_ms": "writes held back",
    "stall_ms": "waiting",
    "period_ms": "whole step",
}
_L1 = {LIBRARY: "cache_rows", SSD: "cache_sets and max_l1_cache_size", UVM: "the load factor"}
_FASTER_READS = {
    LIBRARY: "Spare the drive some of the reads with l2_rows, or use a faster drive.",
    SSD: "Put more reads in flight with ssd_rocksdb_shards, spare some with l2_cache_size, or use "
    "more or faster drives.",
    UVM: "Use a faster link, or move the busiest tables into HBM.",
}
_MORE_CPU = (
    "No read reached the drive, so their time is the CPU's: leave the cache a free core, or spare "
    "it some reads with l2_rows."
)
_FASTER_WRITES = {
    LIBRARY: "Give the store larger memtables with StoreSettings(write_buffer_bytes=N), or more "
    "shards.",
    SSD: "Spread the writes with more ssd_rocksdb_shards, and raise ssd_rocksdb_write_buffer_size.",
}
_PIPELINE = "prefetch_pipeline=True, under PrefetchTrainPipelineSparseDist"
_UNKNOWN_TO_FBGEMM = "No setting of FBGEMM's logs this."
_TIMESTAMPS = "Put the time in the logger's format, as with %(asctime)s, and log several windows."
_CLOCKS = "FBGEMM logs this as l2_cache.perf.get.*, in a build that has those clocks."
_WOULD_LOG = {
    SSD: {
        "conflict_unique_misses": "FBGEMM's SSD class never counts this. --trace predicts it.",
        **dict.fromkeys(["l2_hit_rate", "rows_read"], "An l2_cache_size above 0 logs this."),
        **dict.fromkeys(
            ["prefetch_duration_ms", "stall_ms"],
            "FBGEMM times a prefetch only with prefetch_pipeline=False, and no pipeline.",
        ),
        "write_duration_ms": "FBGEMM's clocks for this time only the queuing.",
        **dict.fromkeys(["read_duration_ms", "write_wait_ms"], _CLOCKS),
    },
    UVM: dict.fromkeys(["prefetch_duration_ms", "stall_ms"], f"It is timed with {_PIPELINE}."),
    LIBRARY: {
        "l2_hit_rate": "An l2_rows above 0 logs this.",
        "write_wait_ms": "This library logs write_duration_ms instead.",
        **dict.fromkeys(OF_ROCKSDB, "store_metrics=True logs this."),
    },
}


def name_of(cache: LoggedCache) -> str:
    place = Path(cache.file).name if cache.rank is None else f"rank {cache.rank}"
    own = cache.tables or (cache.id and f"TBE {cache.id}")
    return f"{place}, {listing([own])}" if own else place


def verdict(findings: Sequence[Finding], prediction: Prediction | None) -> str:
    mismatch = "".join(_mismatch(prediction)) if prediction and prediction.judged else ""
    if all(f.wait.busy_ms is None and f.cache.measured.unique_indices is None for f in findings):
        return (
            "The log has no counts, so it does not show what the job waits for. If it was "
            f"filtered, give all of its lines. {SWITCH_ON}"
        )
    worst = findings[0]
    where = ""
    if len(findings) > 1 and worst.cause != "nothing":
        alike = sum(each.cause == worst.cause for each in findings)
        where = (
            f"That holds for {alike:,} of the {len(findings):,} caches, "
            f"and the figures are those of {name_of(worst.cache)}."
        )
    waiting = _wait(worst.wait, worst.cache)
    return sentences(*_cause(worst), where, waiting, *remedies(worst), mismatch)


def _cause(finding: Finding) -> Iterator[str]:
    cache, cause, wait = finding
    figures, source = cache.recent, "host memory" if cache.stack == UVM else "the drive"
    fills_the_step = (wait.busy_ms or 0) > 0.9 * wait.period_ms and wait.period_basis == "measured"
    sure = wait.stall_ms is not None or fills_the_step
    waits = "The job waits for" if sure else "The job probably waits for"
    yield {
        "too_small": f"{waits} reads, because the cache is too small.",
        "not_yet_full": f"{waits} reads, because the cache is not yet full.",
        "conflict_misses": f"{waits} conflict misses, as the steps in flight overflow L1.",
        "reads": f"{waits} reads from {'the store' if reads_only_memory(cache) else source}.",
        "write_backs": f"{waits} write-backs to {source}.",
        "prefetch": f"{waits} the prefetch itself.",
        "nothing": "The job waits for nothing that this log shows.",
    }[cause]
    if figures.hit_rate is None:
        return
    hits = f"L1 hits {show_share(figures.hit_rate)}"
    misses = f"{hits}, which leaves {show_number(figures.unique_misses)} misses a step"
    if cause == "conflict_misses":
        rows, lookups = figures.conflict_unique_misses, figures.conflict_misses
        amount = f"{show_number(lookups)} lookups" if rows is None else show_number(rows)
        yield f"{misses}, and has no room for {amount} of them."
    elif cause == "write_backs":
        yield f"{hits}, and writes take {show_ms(write_ms(figures))} a step."
    elif cause in ("nothing", "prefetch") or not (each_us := us_per_read(cache)):
        yield f"{hits}." if cause == "nothing" else f"{misses}."
    else:
        yield f"{misses}, and reads take {show_number(each_us)} us a row."


def _wait(wait: Wait, cache: LoggedCache) -> str:
    step = f"a step of {show_ms(wait.period_ms)}"
    assumed = ""
    if wait.period_basis == "assumed":
        assumed = " The step time is assumed; set yours with --step-time."
    if wait.stall_ms is not None:
        return f"It waits {show_ms(wait.stall_ms)} in {step}.{assumed}"
    if wait.busy_ms is not None:
        return f"Fetching rows takes {show_ms(wait.busy_ms)}, beside {step}.{assumed}"
    if cache.recent.hit_rate is None:
        return ""
    if wait.is_noticeable is False:
        return f"Those misses are too few to slow {step}."
    return "The log times nothing, so this rests on the counts alone."


def remedies(finding: Finding) -> Iterator[str]:
    """The one for its cause comes first, and then those for what else is amiss."""
    cache, cause, wait = finding
    stack, figures = cache.stack, cache.recent
    if cause == "nothing":
        return
    if cause == "conflict_misses":
        # Twice the rows of two steps leaves room in nearly every set.
        rows = max(math.ceil(4 * figures.unique_indices), 2 * (cache.cache_rows or 0))
        yield f"Make the cache larger, with {_L1[stack]}: try {rows:,} rows."
    elif cause == "too_small":
        yield f"Make the cache larger, with {_L1[stack]}."
    elif cause == "not_yet_full":
        yield "Let it warm up, and diagnose again: until it is full, a larger one would not help."
    elif cause == "write_backs":
        yield _FASTER_WRITES[stack]
    slow = cause in ("too_small", "not_yet_full") and (us_per_read(cache) or 0) > USUAL_ROW_US
    if cause == "reads" or slow:
        faster = _MORE_CPU if reads_only_memory(cache) else _FASTER_READS[stack]
        yield f"{'Reads are slow too. ' if slow else ''}{faster}"
    if cause in ("reads", "write_backs") and figures.hit_rate < 1 - FEW_MISSES:
        yield f"A larger cache, by {_L1[stack]}, would also have fewer of them."
    if "unpipelined" in cache.corrections:
        yield f"No prefetch overlaps compute. Train with {_PIPELINE}."
    elif stack == LIBRARY and _could_be_hidden(wait, figures):
        yield "Fetch ahead of the step, by looping over cache.steps() or module.prefetched()."
    elif cause == "prefetch":
        yield "Spread the lookups over more ranks, or keep small tables out of the cache."


def _could_be_hidden(wait: Wait, figures: Figures) -> bool:
    """It waits for all of a prefetch, although its compute has time to spare for a part."""
    fetching_ms, stall_ms = figures.prefetch_duration_ms or math.inf, wait.stall_ms or 0
    spare_ms = wait.period_ms - stall_ms - (figures.write_duration_ms or 0)
    return stall_ms >= 0.9 * fetching_ms and spare_ms >= 0.2 * fetching_ms


def _mismatch(prediction: Prediction) -> Iterator[str]:
    figures = [
        f"{show_number(prediction.measured[name])} {NAMES[name]} against "
        f"{show_number(prediction.predicted[name])}"
        for name in prediction.differing
    ]
    if not figures:
        alike = in_words(NAMES[name] for name in prediction.judged)
        yield f"The simulation agrees with the log in its {alike}."
        return
    yield (
        "The counters differ from the simulation's, so the recording or the flags are not this "
        f"job's: a step in the log has {in_words(figures)}. "
    )
    if prediction.differing == ["unique_misses"]:
        yield "Check --cache, --policy and --prefetch."
    else:
        yield "Check the trace, --batch-size, --ranks and --sharding."


def of_a_prediction(prediction: Prediction, caches: Sequence[LoggedCache]) -> Iterator[str]:
    run = prediction.run
    if any(cache.stack != prediction.caches[0].stack for cache in caches):
        yield (
            "The log has caches of several stacks. The simulation is set beside those of "
            f"{prediction.caches[0].stack}; choose the others with --stack."
        )
    if not prediction.judged:
        yield (
            "The log does not say which of the trace's tables those caches hold, so the counters "
            "cannot be compared. Name the tables as the job does, with --tables."
        )
    elif "unique_misses" not in prediction.judged:
        yield (
            "The trace ends before the log's first window does, and before the caches settle, so "
            "their misses cannot be compared. Record more steps, or forecast with --job-steps."
        )
    logged = {cache.row_bytes for cache in prediction.caches if cache.row_bytes}
    if logged - (simulated := {cache.row_bytes for cache in run.caches}):
        yield (
            f"The log's rows have {listing(map(str, sorted(logged)))} bytes, and the simulation's "
            f"{listing(map(str, sorted(simulated)))}. Check --dim, --dtype and --optimizer."
        )
    yield from run.warnings


def warnings(
    findings: Sequence[Finding], cut_windows: int, silent: Sequence[Path]
) -> Iterator[str]:
    caches = [finding.cache for finding in findings]
    for cache in [cache for cache in caches if impossible_rate(cache)][:1]:
        rate, ceiling = show_number(impossible_rate(cache)), show_number(rate_ceiling(cache))
        part, why = ("link", "") if cache.stack == UVM else ("drive", ", or memory served them")
        yield (
            f"The read rate of {name_of(cache)} is impossible: {rate} rows/s is above the ceiling "
            f"of {ceiling} for any {part}. The clock missed the reads{why}."
        )
    for cache in [cache for cache in caches if (cache.windows["hit_rate"] < 0).any()][:1]:
        yield (
            f"The hit rate of {name_of(cache)} is impossible: it has more misses than distinct "
            "rows. Several ranks' lines may be mixed, so put the rank in the logger's format."
        )
    if restarts := max((int(cache.windows["restarts"][-1]) for cache in caches), default=0):
        yield (
            f"The log has {counted(restarts, 'restart')}. The means cover all of it, and the "
            "verdict only the last run."
        )
    if caches and len(caches[0].since_restart) == 1:
        yield (
            "The verdict rests on a single window, which cannot show whether the cache has "
            "settled. Log for longer, or more often."
        )
    if sum(cache.rank is None for cache in caches) > 1:
        yield (
            "The lines name no rank, so each cache is taken to be alone on one. Put `rank N` in "
            "the logger's format, or in each file's name."
        )
    if cut_windows:
        yield f"Left out: {counted(cut_windows, 'window')} whose counts are cut off or negative."
    if silent:
        yield f"There are no statistics in {listing((file.name for file in silent), 3)}."


def corrections(caches: Sequence[LoggedCache]) -> Iterator[str]:
    made = {
        name: (value, cache) for cache in caches[::-1] for name, value in cache.corrections.items()
    }
    if "first_window" in made:
        yield (
            "FBGEMM's first window counts more prefetches than steps. It was "
            f"{show_share(made['first_window'][0])} too high, and is scaled down."
        )
    if "bytes" in made:
        yield "FBGEMM logs UVM's counts as bytes. They are divided by the size of a row."
    if "conflicts" in made:
        yield "FBGEMM's SSD class always logs num_conflict_unique_misses as 0, so that is left out."
    if made.keys() & {"read_duration_ms", "write_duration_ms"}:
        milliseconds, cache = made.get("read_duration_ms", (0, caches[0]))
        rate = 1e3 * (reads(cache.recent) or 0) / milliseconds if milliseconds else 0
        yield sentences(
            "FBGEMM's ssd.io_duration clocks can stop before the IO is done, so those under 1 ms "
            "are left out.",
            f"They would give an impossible {show_number(rate)} rows/s, above any drive's ceiling."
            if rate > rate_ceiling(cache)
            else "",
        )
    if "timestamps" in made:
        yield (
            f"The timestamps give a step of {show_ms(made['timestamps'][0])}, which is less than "
            "its own reads take, so they are left out."
        )


def not_logged(caches: Sequence[LoggedCache], figures: Figures) -> dict[str, str]:
    missing = [name for name in FIGURES if figures[name] is None]
    if figures.unique_indices is None:
        return dict.fromkeys(missing, SWITCH_ON)
    stack = caches[0].stack
    otherwise = (
        "A LoggingReporter of this release logs it." if stack == LIBRARY else _UNKNOWN_TO_FBGEMM
    )
    advice = _WOULD_LOG[stack] | {"period_ms": _TIMESTAMPS, "hit_rate": "No row was looked up."}
    return {name: advice.get(name, otherwise) for name in missing}

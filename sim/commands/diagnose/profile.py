"""A device profile in which the costs that a log shows replace the rated ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sim.commands.diagnose.causes import NOTICEABLE, is_filling
from sim.commands.diagnose.means import combined
from sim.config.device import DEFAULT_CLASS, Device, find_device
from sim.config.stacks.torchrec_ssd import reads_in_flight
from sim.options import RANKS_PER_HOST, Diagnose
from sim.results.diagnosis import (
    LIBRARY,
    SSD,
    UVM,
    Finding,
    LoggedCache,
    Prediction,
    Wait,
    impossible_rate,
    rate_ceiling,
    reads,
    reads_only_memory,
)
from sim.results.summary import Figures
from sim.support.units import counted, show_number
from ssdcache.errors import InputError
from ssdcache.store.settings import StoreSettings

_FEWEST_ROWS = 10  # in a step; the time of fewer is its fixed cost
# Each measured cost has these in it, or outdates them.
_INCLUDED = {
    "read_iops": (
        *("read_latency_us", "queue_depth", "busy_read_factor", "busy_cores"),
        *("host_read_us", "host_read_bandwidth"),
    ),
    "host_row_us": ("host_step_us",),
    "host_write_us": ("host_write_bandwidth",),
}


def measured_device(
    findings: Sequence[Finding], ranks: int, prediction: Prediction | None, options: Diagnose
) -> Device:
    """`findings` are those of the slowest rank, and the log shows that many `ranks`."""
    base = find_device(options.device or DEFAULT_CLASS)
    caches = [finding.cache for finding in findings if _times_its_reads(finding)]
    figures = combined(caches)
    costs: dict[str, Any] = {}
    if caches and caches[0].stack == UVM:
        costs = dict(_link_costs(caches, figures))
        setting = "The link's rate includes all of a prefetch's work."
    elif caches:
        on_host, sharing = _sharing(caches[0], ranks, prediction, options)
        costs = dict(_store_costs(figures, findings[0].wait, _load(caches[0], sharing, options)))
        shards = counted(caches[0].shards or options.shards, "shard")
        setting = (
            f"The host is taken to have {counted(on_host, 'rank')} (--ranks-per-host) and "
            f"{counted(options.drives, 'drive')} (--drives)"
            f"{f', and a store {shards} (--shards)' if caches[0].stack == SSD else ''}. "
            "The read rate is what the job reached, and the drive may be capable of more."
        )
    if not costs:
        raise InputError(
            f"cannot write {options.out}: the log times no reads that can be believed. Take one "
            "from when the store has outgrown memory. Without --out, the report says what would "
            "log them"
        )
    measured = ", ".join(costs)
    if iops := costs.get("read_iops"):
        if iops > rate_ceiling(caches[0]):
            raise InputError(
                f"cannot write {options.out}: no drive reads {show_number(iops)} rows/s. Give the "
                "job's own --ranks-per-host and --drives, or a log from when its store has "
                "outgrown memory"
            )
        costs |= {name: getattr(Device, name) for cost in costs for name in _INCLUDED[cost]}
        costs |= _implied(caches[0], iops, sharing, options)
    note = f"Measured in a job's log: {measured}. {setting} All else is as in {base.name}."
    return replace(base, name=str(options.out), **costs, measured=measured, note=note)


def _times_its_reads(finding: Finding) -> bool:
    cache = finding.cache
    too_few = (reads(cache.recent) or 0) < _FEWEST_ROWS
    if too_few or impossible_rate(cache) or reads_only_memory(cache):
        return False
    return cache.recent.read_duration_ms is not None or finding.cause != "prefetch"


def _sharing(
    cache: LoggedCache, ranks: int, prediction: Prediction | None, options: Diagnose
) -> tuple[int, float]:
    """The ranks on its host, and their reads over those of its own rank."""
    if not prediction:
        on_host = min(
            options.ranks or options.ranks_per_host or ranks,
            options.ranks_per_host or RANKS_PER_HOST,
        )
        return on_host, on_host
    run = prediction.run
    own = next((each for each in run.ranks if each.rank == (cache.rank or 0)), None)
    on_host = run.config.ranks_per_host
    if not own or not own.rows_read:
        return on_host, on_host
    of_host = sum(each.rows_read for each in run.ranks if each.host == own.host)
    return on_host, min(of_host / own.rows_read, on_host)


def _link_costs(caches: Sequence[LoggedCache], figures: Figures) -> Iterator[tuple[str, int]]:
    """A row that enters L1 sends a victim back, once the cache is full."""
    moved = sum(
        (cache.recent.unique_misses - (cache.recent.conflict_unique_misses or 0))
        * (cache.row_bytes or 0)
        * (1 if is_filling(cache) else 2)
        for cache in caches
    )
    if figures.prefetch_duration_ms and moved > 0:
        yield "link_bandwidth", max(round(1e3 * moved / figures.prefetch_duration_ms), 1)


def _load(cache: LoggedCache, sharing: float, options: Diagnose) -> float:
    """The reads of one drive, over those of one rank. A shard of FBGEMM's lies on one drive."""
    reached = options.drives if cache.stack == LIBRARY else cache.shards or options.shards
    return max(sharing / options.drives, 1 / min(reached, options.drives))


def _store_costs(figures: Figures, wait: Wait, load: float) -> Iterator[tuple[str, float]]:
    fetching_ms, waiting_ms = figures.prefetch_duration_ms, figures.write_wait_ms or 0
    if not (reading_ms := figures.read_duration_ms or fetching_ms):
        return
    yield "read_iops", _rounded(1e3 * (reads(figures) or 0) / reading_ms * load)
    if (rest_ms := (fetching_ms or 0) - reading_ms - waiting_ms) > 0 and figures.unique_indices:
        yield "host_row_us", _rounded(1e3 * rest_ms / figures.unique_indices)
    written = figures.unique_misses if figures.rows_written is None else figures.rows_written
    writing_ms = figures.write_duration_ms or 0
    if waiting_ms > NOTICEABLE * wait.period_ms:
        # Writes that hold a read up have gone on ever since the read before it.
        writing_ms = max(writing_ms, waiting_ms, wait.period_ms - reading_ms - max(rest_ms, 0))
    if writing_ms and written >= _FEWEST_ROWS:
        yield "host_write_us", _rounded(1e3 * writing_ms / written)


def _implied(cache: LoggedCache, iops: float, sharing: float, options: Diagnose) -> dict[str, Any]:
    """With fewer reads in flight than the job had, the rate falls in proportion."""
    of_fbgemm = reads_in_flight(cache.shards or options.shards, options.io_uring)
    usual = StoreSettings.read_threads if cache.stack == LIBRARY else of_fbgemm
    in_flight = max(round((options.queue_depth or usual) * _load(cache, sharing, options)), 1)
    return {
        "calibrated": True,
        "read_threads": in_flight,
        "serial_read_us": _rounded(1e6 / iops * in_flight),
    }


def _rounded(value: float) -> float:
    return max(float(f"{value:.4g}"), 1e-6)

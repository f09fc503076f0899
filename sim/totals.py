"""Every figure of a whole run, declared once. Results, reports and the manual derive from this.

The sum or peak of each per-step metric is a total too, under the metric's own name.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from sim.support.units import show_bytes, show_days, show_ms, show_number, show_rate, show_share
from ssdcache.stats.metrics import METRICS

Totals = dict[str, Any]
# `device` needs a drive to be named, and only a `replay` has its own.
Scope = Literal["run", "device", "replay"]
_SHOW_BY_UNIT: dict[str, Callable[[Any], str]] = {
    "bytes": show_bytes,
    "bytes a second": show_rate,
    "count": show_number,
    "rows": show_number,
    "days": show_days,
    "ms": show_ms,
    "share": show_share,
    "excess": "{:+.1%}".format,
    "other": str,
}


@dataclass(frozen=True)
class Total:
    name: str
    unit: str
    scope: Scope
    meaning: str


def _declare(scope: Scope, unit: str, **meanings: str) -> list[Total]:
    return [Total(name, unit, scope, meaning) for name, meaning in meanings.items()]


_DECLARED = [
    *_declare(
        "run",
        "share",
        hit_rate="1 - `unique_misses` / `unique_indices`, which is what the drive feels",
        lookup_hit_rate="the share of lookups whose row was a hit",
        l2_hit_rate="`l2_hits` / `l2_lookups`",
        offload_efficiency="step time / (step time + mean stall); null at a step time of 0",
        efficiency_ceiling="the efficiency that [no scheme can exceed](schemes.md#the-ceiling) "
        "with this run's memory, drives and step time; from `compare`, or `simulate --details`",
        memory_share="caches, pad, tags and resident tables, over the bytes of the trace's rows",
        full_memory_share="the same, over the bytes of the declared tables",
        padding_share="the share of cached bytes that is lost to mixed dims",
    ),
    *_declare(
        "run",
        "excess",
        misses_over_belady="the excess over `belady` in the same sweep, as a share of its misses",
    ),
    *_declare(
        "run",
        "ms",
        state_transfer_ms="the part of `stall_ms` in which UVM's optimizer state crosses the link",
    ),
    *_declare(
        "run",
        "other",
        limited_by="the resource that takes the most time; null if a replay was short of cores",
        too_short="whether a longer trace would give another answer; see [forecasts](forecasts.md)",
    ),
    *_declare(
        "run",
        "count",
        steps="the steps that count",
        late_steps="steps that stalled",
        steady_from_step="the step by which every tier had filled and turned over",
        steady_steps="the steps since then",
        closing_flush_rows="dirty rows at the end, which are not in `rows_written`",
        imbalance="the busiest rank's reads over the mean",
        reads_per_second="drive reads, at the pace of the step time",
        reads_per_second_p99="the same in the 99th percentile of steps",
    ),
    *_declare(
        "run",
        "bytes a second",
        read_bytes_per_second="the bytes of those rows",
        read_bytes_per_second_p99="the same in the 99th percentile of steps",
        written_bytes_per_second="the bytes of rows written, at that pace",
        written_bytes_per_second_p99="the same in the 99th percentile of steps",
    ),
    *_declare(
        "run",
        "bytes",
        written_bytes_per_day="the bytes of rows written in a day of steady state",
        written_bytes_per_day_p99="the same in the 99th percentile of steps",
        hbm_bytes="GPU memory of the fullest rank; `memory` has the components",
        dram_bytes="memory of the fullest host",
        scheme_bytes="L1, its tags, the pad and the bookkeeping on the fullest rank, which "
        "`compare` makes equal",
    ),
    *_declare(
        "device",
        "share",
        drive_utilisation="the share of the step time for which the drives are busy",
        drive_headroom="the rest of it",
    ),
    *_declare(
        "device",
        "days",
        ssd_life_days="how long the drives last; see [wear](models.md#wear-and-drive-counts)",
        ssd_life_days_low="the same at the highest write amplification",
        ssd_life_days_high="the same at the lowest",
    ),
    *_declare(
        "device",
        "count",
        dwpd="drive writes per day",
        drives_for_speed="the drives that a host needs to keep up",
        drives_for_endurance="those that it needs to stay within their rating",
        drives_for_capacity="those that it needs to hold the store",
    ),
    *_declare(
        "device", "other", wear_factors="each factor of the wear, marked measured or assumed"
    ),
    *_declare(
        "replay",
        "ms",
        elapsed_ms="all steps and the closing flush, without set-up or compilation",
        statistics_ms="the part spent sampling RocksDB and the system",
        timeline_stall_ms="the stall that is used in place of the measured one, if steps overran",
    ),
    *_declare(
        "replay",
        "count",
        overrun_steps="steps whose own compute outlasted the step time",
        busy_cores="the cores that other programs kept busy meanwhile, if over 0.4",
        read_amplification="file bytes read over row bytes, for the whole run and its flush",
        write_amplification="the same for writes",
        read_us_per_row="the time of reading, for each row",
        write_us_per_row="the same for writes",
    ),
    *_declare(
        "replay",
        "other",
        store_rewritten="whether the run was long enough for write amplification to be measured",
    ),
    *_declare(
        "replay",
        "bytes a second",
        read_bandwidth_bytes_per_second="row bytes, while reading",
        write_bandwidth_bytes_per_second="row bytes, while writing",
    ),
    *_declare("replay", "bytes", peak_memory_bytes="the highest `rss_bytes`"),
    *_declare(
        "replay",
        "share",
        peak_memory_share="its share of the host's memory",
        memtable_hit_rate="reads that never reached a file",
    ),
]
TOTALS = {total.name: total for total in _DECLARED}
# Those that a sample or a forecast gives a range, as NAME_low and NAME_high.
RANGED = (
    "unique_misses",
    "rows_read",
    "rows_written",
    "hit_rate",
    "stall_ms",
    "offload_efficiency",
    "written_bytes_per_day",
    "ssd_life_days",
)


def complete(totals: Mapping[str, Any], *scopes: Scope) -> Totals:
    """With every total of those scopes, null if it is not known. An undeclared one is a bug."""
    undeclared = totals.keys() - TOTALS.keys() - METRICS.keys()
    assert not undeclared, f"declare {undeclared} in {__name__}"
    return dict(totals) | {name: totals.get(name) for name in names_in(*scopes)}


def names_in(*scopes: Scope) -> list[str]:
    return [total.name for total in _DECLARED if total.scope in scopes]


def show(name: str, value: Any) -> str:
    """A total, or one step's value of a metric, in its unit."""
    unit = METRICS[name].unit if name in METRICS else TOTALS[name].unit
    return "n/a" if value is None else _SHOW_BY_UNIT[unit](value)

"""From the events that a cache logged to its figures, corrected where FBGEMM's mislead."""

import math

import numpy as np

from sim.commands.diagnose.lines import COUNTS
from sim.commands.diagnose.means import means
from sim.commands.diagnose.series import Series
from sim.results.diagnosis import FIGURES, LIBRARY, SSD, UVM, WINDOW, LoggedCache
from ssdcache.arrays import Array

_DAY_SECONDS = 86_400
# FBGEMM's IO clocks may stop once the work is queued, which never takes this long.
_LONGEST_QUEUING_MS = 1.0
_SHORTEST_TIMED_SECONDS = 2  # many loggers give whole seconds


class _Events(dict[str, Array]):
    """By window, from one start of the job to the next. What was not logged is NaN."""

    def __missing__(self, name: str) -> Array:
        return np.full(len(self["step"]), np.nan)


def logged_cache(series: list[Series]) -> LoggedCache:
    names = {name for each in series for name in each.columns}
    columns = {name: np.concatenate([each[name] for each in series]) for name in names}
    starts = np.flatnonzero(np.diff(columns["step"]) <= 0) + 1
    latest, corrections = series[-1], dict[str, float]()
    parts = []
    for start, stop in zip([0, *starts], [*starts, None], strict=True):
        events = _Events({name: column[start:stop] for name, column in columns.items()})
        parts.append(_windows(latest.stack, events, corrections))
        parts[-1]["restarts"] = len(parts) - 1
    windows = np.concatenate(parts)
    facts = {name: _median(events[name]) for name in ("row_bytes", "cache_rows", "shards")}
    return LoggedCache(
        stack=latest.stack,
        rank=latest.rank,
        file=str(latest.file),
        id=latest.cache or None,
        tables=latest.tables or None,
        **{name: round(value) if value >= 1 else None for name, value in facts.items()},
        windows=windows,
        measured=means(windows),
        recent=means(parts[-1][len(parts[-1]) // 2 :]),
        corrections=corrections,
    )


def _windows(stack: str, events: _Events, corrections: dict[str, float]) -> Array:
    ends = events["step"]
    windows = np.zeros(len(ends), WINDOW)
    if stack == LIBRARY:
        windows["steps"] = ends - events["first_step"] + 1
        events["row_bytes"] = np.fmax(events["row_bytes"], events["calls_bytes"])
        _count(events, _median(events["row_bytes"]))
        events["read_duration_ms"] = np.fmax(events["read_duration_ms"], events["io_read_ms"])
        written_ms = events["io_l1_write_ms"] + events["io_pad_write_ms"]
        events["write_duration_ms"] = np.fmax(events["write_duration_ms"], written_ms)
    else:
        windows["steps"] = max(np.diff(ends).min(initial=ends[0] or ends[-1]), 1)
        _count_as_fbgemm(stack, events, float(windows["steps"][0]), corrections)
    if stack == SSD:
        _time_the_store(events, corrections)
    windows["first_step"] = ends - windows["steps"] + 1
    with np.errstate(divide="ignore", invalid="ignore"):
        unique, sought = events["unique_indices"], events["l2_lookups"]
        events["hit_rate"] = np.where(unique > 0, 1 - events["unique_misses"] / unique, np.nan)
        hits = np.fmax(events["l2_hits"], sought - events["l2_misses"])
        events["l2_hit_rate"] = np.where(sought > 0, hits / sought, events["l2_hit_rate_pct"] / 100)
    if np.isnan(events["period_ms"]).all():
        events["period_ms"] = _periods_ms(events, corrections)
    for name in FIGURES:
        windows[name] = events[name]
    return windows


def _count(events: _Events, row_bytes: float) -> None:
    """The larger of a count's two forms, since FBGEMM rounds down and a line may be cut off."""
    for name in COUNTS[1:]:
        events[name] = np.fmax(events[name], events[f"{name}_bytes"] / (row_bytes or math.nan))


def _count_as_fbgemm(
    stack: str, events: _Events, steps: float, corrections: dict[str, float]
) -> None:
    """A window's calls, in bytes, are a row's bytes times the prefetches of a step."""
    calls, from_the_start = events["calls_bytes"], events["step"][0] == steps
    usual = _median(calls[int(from_the_start) :])
    if math.isnan(usual) and calls[0] > 0:
        # The first window has up to two prefetches too many, and a row's size is a round number.
        sizes = (math.ceil(calls[0] * steps / (steps + extra)) for extra in range(3))
        usual = max(sizes, key=lambda size: size & -size)
    row_bytes = _row_bytes(events, usual)
    events["row_bytes"] = np.full(len(calls), row_bytes)
    _count(events, row_bytes)
    extra = np.round((calls[0] / usual - 1) * steps) if usual else math.nan
    ahead = stack == SSD or not np.isnan(events["prefetch_duration_ms"]).all()
    extra = min(extra, 2) if extra >= 0 else int(ahead)
    prefetches = np.full(len(calls), steps)
    if from_the_start and extra and not np.isnan(events["unique_indices"][0]):
        corrections["first_window"] = extra / steps
        prefetches[0] += extra
    for name in COUNTS[1:]:
        # A window's sum is whole, and FBGEMM rounded its mean down.
        events[name] = np.floor(events[name] * steps + 0.999) / prefetches
    if stack == UVM and row_bytes > 0:
        corrections["bytes"] = row_bytes
    if stack == SSD and not np.isnan(events.pop("conflict_unique_misses")).all():
        corrections["conflicts"] = 0


def _row_bytes(events: _Events, of_calls: float) -> float:
    """Checked against the lookups, since a step may prefetch in several passes, or not at all."""
    size = _median(events["requested_indices_bytes"])
    if (lookups := _median(events["requested_indices"])) > 0 and size > 0:
        agrees = size / (lookups + 2) <= of_calls <= (size + 1) / lookups
        return of_calls if agrees else round(size / (lookups + 0.5))
    if (lookups := _median(events["sampled_lookups"])) > 0 and size > 0 and of_calls > 0:
        return of_calls / max(round(of_calls * lookups / size), 1)
    return of_calls


def _time_the_store(events: _Events, corrections: dict[str, float]) -> None:
    """The clock around a whole read from L2 and RocksDB is sound. It first waits for all writes."""
    writes = [events[f"io_{name}_write_ms"] for name in ("l1", "l2", "pad")]
    clocks = {
        "read_duration_ms": events["io_read_ms"],
        "write_duration_ms": np.where(np.isnan(writes).all(0), np.nan, np.nansum(writes, 0)),
    }
    for name, clock in clocks.items():
        if (usual_ms := _median(clock)) >= _LONGEST_QUEUING_MS:
            events[name] = clock
        elif usual_ms >= 0:
            corrections[name] = usual_ms
    if (events["get_ms"] > 0).any():
        reading_ms = events["get_ms"] - np.nan_to_num(events["write_wait_ms"])
        events["read_duration_ms"] = np.where(reading_ms >= 0, reading_ms, np.nan)
    elif not (events["write_wait_ms"] > 0).any():
        events.pop("write_wait_ms", None)
    events["rows_read"] = np.where(events["l2_lookups"] > 0, events["l2_misses"], np.nan)
    if _median(events["prefetch_duration_ms"]) >= 0:
        # It is timed only where the forward itself has to prefetch.
        events["stall_ms"] = events["prefetch_duration_ms"]
        corrections["unpipelined"] = 0


def _periods_ms(events: _Events, corrections: dict[str, float]) -> Array:
    """By the logger's timestamps, without the windows in which the job paused."""
    seconds, steps = np.diff(events["seconds"]) % _DAY_SECONDS, np.diff(events["step"])
    seconds[seconds > 3 * _median(seconds / steps) * steps + 1] = np.nan
    if np.nansum(seconds) < _SHORTEST_TIMED_SECONDS:
        return events["period_ms"]
    periods_ms: Array = np.r_[np.nan, 1e3 * seconds / steps]
    busy_ms = _median(np.fmax(events["read_duration_ms"], events["stall_ms"]))
    if (mean_ms := float(np.nanmean(periods_ms))) < 0.8 * busy_ms:
        corrections["timestamps"] = mean_ms
        return events["period_ms"]
    return periods_ms


def _median(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else math.nan

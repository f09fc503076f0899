"""Whether a job waits for its caches, and for what. docs/diagnosing.md has these rules."""

from collections.abc import Sequence

import numpy as np

from sim.commands.diagnose.means import by_rank, combined, means
from sim.config.device import CLASSES, DEFAULT_CLASS
from sim.options import DEFAULT_LINK, DEFAULT_STEP_MS
from sim.results.diagnosis import (
    FEW_MISSES,
    LIBRARY,
    USUAL_ROW_US,
    UVM,
    Cause,
    Finding,
    LoggedCache,
    Wait,
    reads,
    us_per_read,
    write_ms,
)
from sim.results.summary import Figures
from sim.support.ratios import ratio

NOTICEABLE = 0.05  # of a step
# The share of a step that surely hides a prefetch.
_HIDING, _HIDING_IN_TORCHREC = 0.9, 0.5
_MANY_CONFLICTS = 0.1  # of the misses
_USUAL_MISSES = 0.25  # of the distinct rows
_STILL_FALLING = 0.96
_LONE_READ_MS = CLASSES[DEFAULT_CLASS].read_latency_us / 1e3
_MANY_IN_FLIGHT = 16
_HARDLY_ANY_MISSES = 0.01  # of the distinct rows


def findings(caches: Sequence[LoggedCache], step_ms: float | None) -> list[Finding]:
    """One for each cache, the gravest first. A rank's caches take turns, so their times add up."""
    found = []
    for own in by_rank(caches):
        wait = _wait(own, step_ms)
        for cache in own:
            minor = (_busy_ms(cache.stack, cache.recent) or np.inf) < 0.1 * (wait.busy_ms or 0)
            idle = minor or wait.is_noticeable is False
            found.append(Finding(cache, "nothing" if idle else _cause(cache, wait), wait))
    return sorted(found, key=_severity, reverse=True)


def _severity(finding: Finding) -> tuple[float, ...]:
    cache, wait = finding.cache, finding.wait
    return (
        finding.cause != "nothing",
        cache.recent.unique_misses is not None,
        wait.stall_ms or wait.busy_ms or 0,
        _busy_ms(cache.stack, cache.recent) or 0,
        (cache.recent.unique_misses or 0) * (cache.row_bytes or 1),
    )


def _busy_ms(stack: str, figures: Figures) -> float | None:
    """The time for which a step occupies the cache's queue."""
    fetching, reading = figures.prefetch_duration_ms, figures.read_duration_ms
    if fetching is None and reading is None:
        return write_ms(figures) or figures.stall_ms
    if stack == LIBRARY:
        return float(max(fetching or 0, reading or 0) + (write_ms(figures) or 0))
    return float(max(fetching or 0, (reading or 0) + (write_ms(figures) or 0)))


def _wait(caches: Sequence[LoggedCache], step_ms: float | None) -> Wait:
    """Of the rank that has these caches."""
    figures = combined(caches)
    stack, stall_ms = caches[0].stack, figures.stall_ms
    busy_ms = _busy_ms(stack, figures)
    basis = "measured" if figures.period_ms else "assumed" if step_ms is None else "given"
    period_ms = figures.period_ms or (DEFAULT_STEP_MS if step_ms is None else step_ms) + (
        stall_ms or 0
    )
    hiding_ms = (_HIDING if stack == LIBRARY else _HIDING_IN_TORCHREC) * period_ms
    noticeable, untimed_ms = None, sum(map(_untimed_ms, caches))
    if stall_ms is not None:
        noticeable = stall_ms > NOTICEABLE * period_ms
    elif busy_ms is not None:
        noticeable = busy_ms > hiding_ms
        if basis == "assumed" and not noticeable and busy_ms > NOTICEABLE * period_ms:
            noticeable = None  # the real step may be too short to hide it
    elif untimed_ms / (1 if stack == UVM else _MANY_IN_FLIGHT) > hiding_ms:
        noticeable = True
    elif basis != "assumed" and untimed_ms < NOTICEABLE * period_ms:
        noticeable = False
    return Wait(stall_ms, busy_ms, period_ms, basis, noticeable)


def _untimed_ms(cache: LoggedCache) -> float:
    """What its misses would take over the usual link, or one by one from the usual drive."""
    each_ms = _LONE_READ_MS
    if cache.stack == UVM:
        each_ms = 2e3 * (cache.row_bytes or 0) / DEFAULT_LINK
    return float((reads(cache.recent) or 0) * each_ms)


def _cause(cache: LoggedCache, wait: Wait) -> Cause:
    figures = cache.recent
    misses, missing = figures.unique_misses, ratio(figures.unique_misses, figures.unique_indices)
    reading, writing = figures.read_duration_ms, write_ms(figures) or 0
    if not misses or missing is None:
        return "prefetch" if wait.is_noticeable else "nothing"
    conflicts = figures.conflict_unique_misses
    if conflicts is None:
        conflicts = figures.conflict_misses or 0
    if conflicts > max(_MANY_CONFLICTS * misses, 0.01 * figures.unique_indices):
        return "conflict_misses"
    if wait.is_noticeable is None and missing < FEW_MISSES:
        return "nothing"
    if _writes_dominate(cache.stack, figures):
        return "write_backs"
    if reading is None and missing < _HARDLY_ANY_MISSES:
        reading = misses * _LONE_READ_MS
    if reading is not None and reading + writing < 0.25 * (figures.prefetch_duration_ms or 0):
        return "prefetch"
    if missing >= FEW_MISSES / 2 and is_filling(cache):
        return "not_yet_full"
    # A wait is misses times the cost of each, so the one that is further above the usual is blamed.
    usual_us = USUAL_ROW_US * missing / _USUAL_MISSES
    return "reads" if missing < FEW_MISSES or (us_per_read(cache) or 0) > usual_us else "too_small"


def _writes_dominate(stack: str, figures: Figures) -> bool:
    reading, writing = figures.read_duration_ms or 0, write_ms(figures) or 0
    if stack != LIBRARY:
        return writing > reading
    # While RocksDB's flushes fall behind, its many files slow the reads too.
    if (figures.write_stall_ms or 0) > 0.1 * (reading + writing) > 0:
        return True
    # A row that was never stored is read quickly, so even sound writes can take longer.
    each_us = 1e3 * writing / (figures.rows_written or figures.unique_misses)
    return bool(writing > (1 if each_us > USUAL_ROW_US else 4) * reading)


def is_filling(cache: LoggedCache) -> bool:
    windows = cache.since_restart
    last = windows[-1]
    if not np.isnan(last["evictions"]):
        grows = len(windows) < 2 or not last["resident_rows"] <= windows[-2]["resident_rows"]
        return bool(grows and last["evictions"] < 0.05 * last["unique_misses"])
    if cache.cache_rows and windows[0]["first_step"] <= 1:
        steps = last["first_step"] + last["steps"]
        return bool(means(windows).unique_misses * steps < 0.9 * cache.cache_rows)
    if len(windows) < 3:
        return False
    quarter = max(len(windows) // 4, 1)
    before, after = means(windows[-2 * quarter : -quarter]), means(windows[-quarter:])
    if before.hit_rate is None or after.hit_rate is None:
        return False
    return bool(1 - after.hit_rate < _STILL_FALLING * (1 - before.hit_rate))

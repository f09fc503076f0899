"""What a running job's log shows. docs/metrics.md defines the figures."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from sim.config.device import CLASSES, Device
from sim.results.documents import SCHEMA, frame_of
from sim.results.runs import Run
from sim.results.summary import Figures
from sim.support.ratios import ratio
from sim.traces.trace import Trace
from ssdcache.arrays import Array

if TYPE_CHECKING:
    import pandas as pd

LIBRARY, SSD, UVM = "ssdcache", "torchrec-ssd", "torchrec-uvm"
OF_ROCKSDB = (
    *("write_stall_ms", "file_read_bytes"),
    *("memtable_bytes", "block_cache_bytes", "table_readers_bytes"),
)
FIGURES = (
    *("requested_indices", "unique_indices", "unique_misses", "hit_rate"),
    *("conflict_unique_misses", "conflict_misses", "evictions", "resident_rows", "l2_hit_rate"),
    *("rows_read", "rows_written", "prefetch_duration_ms", "read_duration_ms"),
    *("write_duration_ms", "write_wait_ms", "stall_ms", "period_ms"),
    *OF_ROCKSDB,
)
WINDOW = np.dtype(
    [(name, np.int64) for name in ("restarts", "first_step", "steps")]
    + [(name, float) for name in FIGURES]
)
Cause = Literal[
    "too_small", "not_yet_full", "conflict_misses", "reads", "write_backs", "prefetch", "nothing"
]
FEW_MISSES = 0.1  # of the distinct rows
USUAL_ROW_US = 20  # for a read or a write, with several in flight
_FASTEST_DRIVE = CLASSES["pcie5-tlc"]
_FASTEST_LINK = 450 * 10**9  # bytes a second, as between a GPU and a CPU on one board


@dataclass(frozen=True, kw_only=True, eq=False)
class LoggedCache:
    stack: str
    rank: int | None
    file: str
    id: str | None  # FBGEMM's
    tables: str | None  # as its lines name them
    row_bytes: int | None
    cache_rows: int | None
    shards: int | None
    windows: Array
    """A record for each window, with NaN for what it did not log."""
    measured: Figures
    recent: Figures
    """Of the later half of the windows since the last restart."""
    corrections: dict[str, float]  # each with the number that its sentence needs

    @property
    def since_restart(self) -> Array:
        latest: Array = self.windows[self.windows["restarts"] == self.windows["restarts"][-1]]
        return latest


class Wait(NamedTuple):
    """Of a rank, in a recent step."""

    stall_ms: float | None
    busy_ms: float | None
    period_ms: float
    period_basis: str
    is_noticeable: bool | None  # None if the log cannot tell


class Finding(NamedTuple):
    cache: LoggedCache
    cause: Cause
    wait: Wait


@dataclass(frozen=True, kw_only=True, eq=False)
class Prediction:
    run: Run
    caches: list[LoggedCache]  # those that it is compared with
    predicted: Figures
    measured: Figures  # over the windows that it is compared with
    steps: int
    same_steps: bool  # or else the trace ends before the log begins
    judged: list[str]
    differing: list[str]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Diagnosis:
    """What `diagnose` returns."""

    files: list[str]
    verdict: str
    cause: Cause
    remedies: list[str]
    measured: Figures
    recent: Figures
    caches: list[LoggedCache]
    findings: list[Finding]
    """One for each cache, the gravest first."""
    corrections: list[str]
    not_logged: dict[str, str]
    """For each figure that is None, what would log it."""
    warnings: list[str]
    trace: Trace | None
    prediction: Prediction | None
    device: Device | None
    tune_command: str | None
    """It sizes the job on the costs of `device`."""

    def __repr__(self) -> str:
        return f"<Diagnosis: {self.verdict}>"

    @property
    def predicted(self) -> Figures | None:
        return self.prediction.predicted if self.prediction else None

    def to_frame(self) -> "pd.DataFrame":
        """A row for each window of each cache."""
        return frame_of(
            {"cache": at, "rank": cache.rank, **dict(zip(WINDOW.names or (), row, strict=True))}
            for at, cache in enumerate(self.caches)
            for row in cache.windows.tolist()
        )

    def to_dict(self) -> dict[str, Any]:
        causes = {finding.cache: finding.cause for finding in self.findings}
        whole = {"schema": SCHEMA, "verdict": self.verdict, "cause": self.cause}
        whole |= {"remedies": self.remedies, "measured": dict(self.measured)}
        if self.trace and (prediction := self.prediction):
            whole["predicted"] = dict(prediction.predicted)
            whole["comparison"] = {
                "measured": dict(prediction.measured),
                **{
                    name: getattr(prediction, name) for name in ("steps", "same_steps", "differing")
                },
                "config": dict(prediction.run.config),
            }
            whole["trace"] = self.trace.to_dict()
        if self.device:
            whole |= {"out": self.device.name, "profile": self.device.profile()}
            whole["tune_command"] = self.tune_command
        whole["recent"] = dict(self.recent)
        whole["caches"] = [_as_json(cache, causes[cache]) for cache in self.caches]
        names = "files", "corrections", "not_logged", "warnings"
        return whole | {name: getattr(self, name) for name in names}


def _as_json(cache: LoggedCache, cause: Cause) -> dict[str, Any]:
    names = "stack", "rank", "file", "id", "tables", "row_bytes", "cache_rows", "shards"
    return {name: getattr(cache, name) for name in names} | {
        "windows": len(cache.windows),
        "steps": int(cache.windows["steps"].sum()),
        "restarts": int(cache.windows["restarts"][-1]),
        "cause": cause,
        "measured": dict(cache.measured),
        "recent": dict(cache.recent),
    }


def is_time(name: str) -> bool:
    return name.endswith("_ms")


def reads(figures: Figures) -> float | None:
    """A step's reads or, where those are not logged, the misses that L2 did not serve."""
    if figures.rows_read is None and figures.unique_misses is not None:
        return float(figures.unique_misses * (1 - (figures.l2_hit_rate or 0)))
    rows: float | None = figures.rows_read
    return rows


def reads_only_memory(cache: LoggedCache) -> bool:
    """RocksDB served every read without a file, so their time says nothing of the drive."""
    return bool(cache.recent.file_read_bytes == 0)


def us_per_read(cache: LoggedCache) -> float | None:
    figures = cache.recent
    milliseconds = figures.read_duration_ms or figures.prefetch_duration_ms
    return ratio(milliseconds and 1e3 * milliseconds, reads(figures))


def write_ms(figures: Figures) -> float | None:
    """What writes cost a step. FBGEMM's cost nothing until a read has to wait for them."""
    cost: float | None = figures.write_wait_ms
    return figures.write_duration_ms if cost is None else cost


def rate_ceiling(cache: LoggedCache) -> float:
    """The most rows a second that the fastest drive, or for UVM the fastest link, delivers."""
    size = cache.row_bytes or 1
    if cache.stack == UVM:
        return _FASTEST_LINK / size
    return min(_FASTEST_DRIVE.read_iops or 0, (_FASTEST_DRIVE.read_bandwidth or 0) / size)


def impossible_rate(cache: LoggedCache) -> float | None:
    """Its rows a second while reading, if that is above the ceiling."""
    rate = ratio(1e6, us_per_read(cache))
    return rate if rate and rate > rate_ceiling(cache) else None

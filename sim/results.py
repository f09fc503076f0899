"""What the commands return. `to_dict` is the JSON document that `--json` prints."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sim.forecast.uncertainty import Uncertainty
from sim.steps import StepTable
from sim.support.scratch import pieces, quantiles
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.errors import Error
from ssdcache.store.settings import StoreSettings

if TYPE_CHECKING:
    import pandas as pd

SCHEMA = 1
_QUANTILES = {"median": 0.5, "p10": 0.1, "p90": 0.9, "p99": 0.99}


class Figures(Mapping[str, Any]):
    """Named values, by attribute or by key. What was not measured is None."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(values or {})

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._values]

    def __repr__(self) -> str:
        return f"Figures({self._values})"


class Range(NamedTuple):
    """A figure that one end lacks, as a drive's life does without writes, has no `high`."""

    low: Any
    high: Any


class Estimate(NamedTuple):
    best: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Traffic:
    requested_indices: int
    unique_indices: int
    unique_misses: int
    rows_read: int
    rows_written: int
    dram_bytes: int
    store_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class CachedTraffic(Traffic):
    rank: int
    hit_rate: float | None
    distinct_rows: int
    pinned_rows: int
    resident_rows: int
    steady_from_step: int | None
    hbm_bytes: int
    memory: dict[str, dict[str, int]]  # in `hbm` and in `dram`, by part


@dataclass(frozen=True, kw_only=True)
class CacheTotals(CachedTraffic):
    tables: list[str]
    dim: int
    dtype: str
    pooling: str
    row_bytes: int
    declared_rows: int | None
    cache_rows: int
    l2_rows: int
    holds_all_rows: bool
    reads_in_flight: int | None
    write_amplification: float | None


@dataclass(frozen=True, kw_only=True)
class RankTotals(CachedTraffic):
    host: int
    prefetch_duration_ms: float


@dataclass(frozen=True, kw_only=True)
class HostTotals(Traffic):
    host: int
    drive_utilisation: float | None = None
    written_bytes_per_day: float | None = None
    drives_for_speed: int | None = None


@dataclass(frozen=True)
class TableTotals:
    name: str
    unique_misses: int
    rows_written: int


@dataclass(frozen=True)
class Rates:
    unique_misses_per_step: float
    rows_read_per_step: float
    rows_written_per_step: float


@dataclass(frozen=True)
class Stretch:
    """The misses of a step, in one part of a job."""

    from_step: int
    to_step: int
    unique_misses: float
    unique_misses_low: float
    unique_misses_high: float


@dataclass(frozen=True, kw_only=True)
class Extrapolation:
    """How a job goes on after its trace has ended."""

    uncertainty: Uncertainty
    start: Rates
    settled: Rates
    fills_at_step: int | None
    course: list[Stretch]


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Of a job whose length was given. docs/forecasts.md defines the figures."""

    recorded_steps: int
    job_steps: int
    distinct_rows: Estimate
    store_bytes: Estimate | None
    extrapolation: Extrapolation | None  # None if the trace covers the job

    @property
    def backtest_error(self) -> float:
        return self.extrapolation.uncertainty.backtest_error if self.extrapolation else 0.0

    def to_dict(self, reasons: list[str]) -> dict[str, Any]:
        figures = {"recorded_steps": self.recorded_steps, "job_steps": self.job_steps}
        for name in ("distinct_rows", "store_bytes"):
            keys = name, f"{name}_low", f"{name}_high"
            figures |= zip(keys, getattr(self, name) or [None] * 3, strict=True)
        beyond = as_json(self.extrapolation) or {}
        if beyond.pop("uncertainty", None):
            beyond["reasons"] = reasons
        return figures | {"backtest_error": self.backtest_error} | beyond


@dataclass(frozen=True, kw_only=True)
class Sampling:
    rate: float
    sampled_rows: int
    error: float  # of the misses, as a share of them


@dataclass(frozen=True, kw_only=True)
class StoreFacts:
    settings: StoreSettings
    page_cache: bool
    size_bytes: int
    file_system: str
    has_drive: bool
    folder: str


@dataclass(frozen=True)
class Verified:
    lookups: int
    rows: int


@dataclass(frozen=True)
class Discrepancy:
    predicted: float | None
    measured: float | None
    error: float | None


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What only a replay has."""

    store: StoreFacts
    closing_flush: Mapping[str, Any]  # by metric
    verified: Verified | None
    prediction: dict[str, Discrepancy]  # by figure; empty unless a device was named
    prediction_basis: str

    def to_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = as_json(self)
        parts["store"] = parts["store"].pop("settings") | parts["store"]
        basis, errors = parts.pop("prediction_basis"), parts.pop("prediction")
        return parts | ({"prediction": {"basis": basis, **errors}} if errors else {})


@dataclass(frozen=True, kw_only=True)
class Basis:
    """How a run came by each kind of figure."""

    counters: str = ""
    times: str = ""
    step_time: str = ""
    stack: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Summary:
    """A run's numbers."""

    step_table: StepTable = field(default_factory=StepTable)
    totals: Figures = field(default_factory=Figures)
    ranges: dict[str, Range] = field(default_factory=dict)
    """Of the totals that a forecast or a sample gives one."""
    memory: dict[str, dict[str, int]] = field(default_factory=dict)
    caches: list[CacheTotals] = field(default_factory=list)
    ranks: list[RankTotals] = field(default_factory=list)
    hosts: list[HostTotals] = field(default_factory=list)
    tables: list[TableTotals] = field(default_factory=list)
    """Only if `details` was asked for."""
    forecast: Forecast | None = None
    sample: Sampling | None = None
    replay: Measurement | None = None
    unknown_keys: int = 0  # that a prefetcher asked for

    @property
    def extrapolation(self) -> Extrapolation | None:
        return self.forecast.extrapolation if self.forecast else None

    def range_of(self, name: str) -> Range | None:
        ends = self.ranges.get(name)
        return ends if ends and ends.low is not None else None

    def cautious(self, name: str) -> float | None:
        """A total, at the low end of its range if it has one."""
        value: float | None = (self.range_of(name) or [self.totals[name]])[0]
        return value


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Run(Summary):
    """One setup's numbers and words. If it failed, `error` says why and it has no figures."""

    config: Figures
    verdict: str = ""
    scope: str = ""
    """The sentences at the start of the verdict that only say what it is about."""
    warnings: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """What it was about the trace that widened a forecast's range."""
    basis: Basis = field(default_factory=Basis)
    fbgemm_lacks: list[str] = field(default_factory=list)
    error: Error | None = None

    def __repr__(self) -> str:
        return f"<Run: {self.error or self.verdict}>"

    @cached_property
    def steps(self) -> Array:
        """A record for each step after the warm-up: its number, then its metrics."""
        return self.step_table.by_step()

    @cached_property
    def per_step(self) -> dict[str, dict[str, Any]]:
        """The distribution of each metric over the steps."""
        return {name: distribution(self.steps[name]) for name in (self.steps.dtype.names or ())[1:]}

    def to_frame(self) -> "pd.DataFrame":
        """A row for each step."""
        return _frame(self.steps)

    def to_dict(self) -> dict[str, Any]:
        if self.error:
            return {"config": dict(self.config), "error": str(self.error), "warnings": []}
        names = ["config", "verdict", "totals", "per_step", "basis", "fbgemm_lacks", "memory"]
        names += ["caches", "ranks", "hosts"] if len(self.ranks) > 1 else ["caches"]
        names += ["tables"] if self.tables else []
        parts = {name: as_json(getattr(self, name)) for name in names}
        ranges = {
            f"{name}_{end}": value
            for name, ends in self.ranges.items()
            for end, value in ends._asdict().items()
        }
        if self.forecast:
            parts["forecast"] = self.forecast.to_dict(self.reasons) | ranges
        if self.sample:
            parts["sample"] = as_json(self.sample) | ranges
        return parts | (self.replay.to_dict() if self.replay else {}) | {"warnings": self.warnings}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Of runs that differ in one setting alone, by their numbers. docs/metrics.md has the rest."""

    setting: str
    by: str
    runs: list[int]
    best: int
    against: int | None
    gain: float


@dataclass(frozen=True, kw_only=True)
class Knee:
    run: int
    depth: int
    depths: list[int]


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """What `simulate` and `replay` return."""

    trace: Trace
    runs: list[Run]
    comparisons: list[Comparison] = field(default_factory=list)
    knees: list[Knee] = field(default_factory=list)
    placement_map: list[dict[str, Any]] = field(default_factory=list)
    """Only if `place` or `details` was given."""

    def to_frame(self) -> "pd.DataFrame":
        """A row for each run: its config, its totals and any error."""
        rows = [
            _scalars({**run.config, **run.totals}) | {"error": run.error and str(run.error)}
            for run in self.runs
        ]
        return _frame(rows)

    def to_dict(self) -> dict[str, Any]:
        names = ["knees", "comparisons", *(["placement_map"] if self.placement_map else [])]
        parts = {name: as_json(getattr(self, name)) for name in names}
        return document(self.trace, runs=[run.to_dict() for run in self.runs], **parts)

    def without_details(self) -> "Result":
        """As it would be if `details` had not been asked for."""
        return replace(
            self,
            runs=[replace(run, tables=[]) for run in self.runs],
            placement_map=self.placement_map if self.runs[0].config.place else [],
        )


def as_json(value: Any) -> Any:
    if is_dataclass(value):
        return {each.name: as_json(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, Mapping):
        return {name: as_json(each) for name, each in value.items()}
    return list(map(as_json, value)) if isinstance(value, list) else value


def document(trace: Trace, **parts: Any) -> dict[str, Any]:
    return {"schema": SCHEMA, "trace": trace.to_dict(), **parts}


def distribution(values: Array) -> dict[str, Any]:
    def measured() -> Iterator[Array]:
        return (values[part][~np.isnan(values[part])] for part in pieces(0, len(values)))

    parts = [
        (len(part), part.sum(dtype=float), part.min(), part.max())
        for part in measured()
        if len(part)
    ]
    if not parts:
        return dict.fromkeys([*_QUANTILES, "mean", "min", "max"]) | {"count": 0}
    counts, sums, lows, highs = zip(*parts, strict=True)
    return dict(zip(_QUANTILES, quantiles(measured(), list(_QUANTILES.values())), strict=True)) | {
        "mean": float(sum(sums) / sum(counts)),
        "min": min(lows).item(),
        "max": max(highs).item(),
        "count": sum(counts),
    }


def frame_of(rows: list[dict[str, Any]]) -> "pd.DataFrame":
    return _frame([_scalars(row) for row in rows])


def _scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not isinstance(value, dict | list)}


def _frame(data: Any) -> "pd.DataFrame":
    import pandas as pd  # slow to import

    return pd.DataFrame(data)

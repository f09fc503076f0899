"""A run's numbers, in all and part by part."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from sim.forecast.epochs import Epochs
from sim.forecast.uncertainty import Uncertainty
from sim.results.documents import as_json
from sim.steps import StepTable
from sim.traces.trace import Trace
from ssdcache.store.settings import StoreSettings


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


class Repetition(TypedDict):
    """The epochs that a trace was seen to repeat."""

    steps: int  # of one
    reshuffled: bool
    growing_tables: list[str]  # those that bring new rows all the same


def repetition(epochs: Epochs | None, trace: Trace) -> Repetition | None:
    if not epochs:
        return None
    growing = [table.name for at, table in enumerate(trace.tables) if at not in epochs.tables]
    return {
        "steps": round(epochs.steps),
        "reshuffled": epochs.reshuffled,
        "growing_tables": growing,
    }


@dataclass(frozen=True, kw_only=True)
class Extrapolation:
    """How a job goes on after its trace has ended."""

    uncertainty: Uncertainty
    epochs: Repetition | None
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


@dataclass(frozen=True, kw_only=True)
class Replayed:
    """The part of a job that a replay ran."""

    host: int
    ranks: list[int]  # those with a cache, each of which had a process
    caches: list[int]  # their places among the job's
    host_caches: int
    job_caches: int
    cores: int  # that they shared


@dataclass(frozen=True)
class Verified:
    lookups: int
    rows: int


@dataclass(frozen=True)
class Discrepancy:
    predicted: float | None
    measured: float | None
    error: float | None
    low: float | None = None  # of the prediction's range, if it has one
    high: float | None = None


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What only a replay has."""

    replayed: Replayed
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


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Summary:
    """A run's numbers."""

    step_table: StepTable = field(default_factory=StepTable)
    totals: Figures = field(default_factory=Figures)
    ranges: dict[str, Range] = field(default_factory=dict)
    """Of the totals that rest on a forecast, a sample, or how much of a step hides a prefetch."""
    memory: dict[str, dict[str, int]] = field(default_factory=dict)
    caches: list[CacheTotals] = field(default_factory=list)
    ranks: list[RankTotals] = field(default_factory=list)
    hosts: list[HostTotals] = field(default_factory=list)
    tables: list[TableTotals] = field(default_factory=list)
    """Only if `details` was asked for."""
    forecast: Forecast | None = None
    sample: Sampling | None = None
    replay: Measurement | None = None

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

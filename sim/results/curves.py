"""Miss curves. Their entries are typed dicts, with the keys that the JSON has."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from sim.forecast.curve import Curve
from sim.results.documents import document, frame_of
from sim.results.summary import Repetition
from sim.traces.trace import Trace
from ssdcache.checks import whole_number

if TYPE_CHECKING:
    import pandas as pd


class CurvePoint(TypedDict):
    cache_rows: int
    unique_misses: int
    hit_rate: float | None
    approximate: bool
    cache_bytes: int
    estimate: bool
    # Only the whole trace's curve has these, for a job that outlasts the trace.
    unique_misses_low: NotRequired[int]
    unique_misses_high: NotRequired[int]
    backtest_error: NotRequired[float]


class CurveTotals(TypedDict):
    steps: int
    unique_indices: int
    cold_misses: int
    exact_from_rows: int | None
    sampled_rows: int | None
    too_short: bool


class CurveForecast(TypedDict):
    recorded_steps: int
    job_steps: int
    distinct_rows: int
    backtest_error: float
    reasons: list[str]
    epochs: Repetition | None
    distinct_rows_low: NotRequired[int]
    distinct_rows_high: NotRequired[int]


@dataclass(frozen=True, kw_only=True, eq=False)
class Curves:
    """What `mrc` returns."""

    trace: Trace
    config: dict[str, Any]
    curve: list[CurvePoint]
    table_curves: dict[str, list[CurvePoint]]
    """For each table, as if it had a cache to itself."""
    totals: CurveTotals
    warnings: list[str]
    forecast: CurveForecast | None = None
    """Where the job's length was given. Each point of `curve` then has a range too."""
    _whole: Curve = field(repr=False)

    def misses(self, cache_rows: int) -> int:
        """At any size, not only those in `curve`."""
        return self._whole.misses(whole_number("cache_rows", cache_rows, 0))

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.curve)

    def to_dict(self) -> dict[str, Any]:
        tables = [{"name": name, "curve": curve} for name, curve in self.table_curves.items()]
        parts: dict[str, Any] = {"config": self.config, "totals": self.totals, "curve": self.curve}
        parts |= {"forecast": self.forecast} if self.forecast else {}
        return document(self.trace, **parts, table_curves=tables, warnings=self.warnings)

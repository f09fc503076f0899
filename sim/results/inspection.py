"""A trace's figures. They are typed dicts, with the keys that the JSON has."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from sim.results.documents import document, frame_of
from sim.traces.trace import Trace

if TYPE_CHECKING:
    import pandas as pd


class TableFigures(TypedDict):
    """Each also has the fields of the trace's `Table`."""

    name: str
    lookups: int
    distinct_rows: int
    height: int
    height_declared: bool
    pooling_factor: float | None
    distinct_rows_per_step: float
    hottest_1pct_share: float | None
    rows_seen_once: int
    new_row_rate: float | None
    hot_set_drift: float | None


class TraceFigures(TypedDict):
    row_bytes: int
    distinct_bytes: int
    padding_share: float | None
    largest_step_rows: int
    rows_in_flight: int
    new_row_rate: float | None
    sizable_cache_rows: int
    long_enough: bool


class FirstSample(TypedDict):
    raw: str
    ids: dict[str, list[int | str]]  # the first of each feature's
    lookups: dict[str, int]


@dataclass(frozen=True, kw_only=True, eq=False)
class Inspection:
    """What `inspect` returns. docs/traces.md defines the figures."""

    trace: Trace
    tables: list[TableFigures]
    totals: TraceFigures
    first_samples: list[FirstSample]
    verdict: str

    def to_frame(self) -> "pd.DataFrame":
        """A row for each table."""
        return frame_of(self.tables)

    def to_dict(self) -> dict[str, Any]:
        whole = document(self.trace, verdict=self.verdict)
        whole["trace"] |= {**self.totals, "tables": self.tables}
        whole["trace"]["first_samples"] = self.first_samples
        return whole

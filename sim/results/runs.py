"""Runs with their words, and how those of a sweep compare."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sim.results.documents import as_json, distribution, document, frame, frame_of
from sim.results.summary import Figures, Summary
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.errors import Error

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Basis:
    """How a run came by each kind of figure."""

    counters: str = ""
    times: str = ""
    step_time: str = ""
    stack: str | None = None
    overlap: str | None = None  # how much of a step hides a prefetch, where that is not known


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

    def with_totals(self, **totals: Any) -> "Run":
        return self if self.error else replace(self, totals=Figures({**self.totals, **totals}))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each step."""
        return frame(self.steps)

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
        if ranges:
            parts["ranges"] = ranges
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
            {**run.config, **run.totals, "error": run.error and str(run.error)} for run in self.runs
        ]
        return frame_of(rows)

    def to_dict(self) -> dict[str, Any]:
        names = ["knees", "comparisons", *(["placement_map"] if self.placement_map else [])]
        parts = {name: as_json(getattr(self, name)) for name in names}
        return document(self.trace, runs=[run.to_dict() for run in self.runs], **parts)

    def without_details(self) -> "Result":
        """As it would be if `details` had not been asked for."""
        return replace(
            self,
            runs=[replace(r, tables=[]).with_totals(efficiency_ceiling=None) for r in self.runs],
            placement_map=self.placement_map if self.runs[0].config.place else [],
        )

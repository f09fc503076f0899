"""What `compare` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sim.results.documents import as_json, document
from sim.results.runs import Result

Activity = Literal["compute", "waiting", "reaching", "reads", "guesses", "writes"]


@dataclass(frozen=True)
class Ceiling:
    """What no scheme can better with that memory."""

    efficiency: float
    rows_read: int


@dataclass(frozen=True)
class LeftOut:
    """A scheme that does not fit."""

    policy: str
    prefetch: str
    scheme_bytes: int  # that it took with the smallest L1 that was tried


class Interval(NamedTuple):
    activity: Activity
    step: int
    start_ms: float
    end_ms: float


class Timeline(NamedTuple):
    """A few steps of a run, and what its slowest queue does meanwhile. They start at 0 ms."""

    steps: range
    length_ms: float
    intervals: list[Interval]
    queue: str  # whose it is, if there are several


@dataclass(frozen=True, kw_only=True, eq=False)
class Ranking(Result):
    """Its `runs` come best first, and any that failed last. Its numbers are places among them."""

    verdict: str
    scope: str
    """The sentences at the start of the verdict that only say what it is about."""
    best: int
    """The first that does not know the future."""
    best_flags: str
    baseline: int
    joined: list[int]
    """Those that the user named."""
    ceiling: Ceiling
    left_out: list[LeftOut]
    timelines: dict[int, Timeline] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        names = ("verdict", "best", "baseline", "ceiling", "left_out")
        parts = {name: as_json(getattr(self, name)) for name in names}
        return document(self.trace, **parts, runs=[run.to_dict() for run in self.runs])

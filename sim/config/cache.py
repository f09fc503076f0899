"""One cache of a job, and the tables that it serves."""

from dataclasses import dataclass
from typing import NamedTuple

from sim.config.sizes import TableShape
from sim.config.tiers import Tier
from ssdcache.planner.policies import POLICIES

WAYS = POLICIES["fbgemm"].set_rows


class Span(NamedTuple):
    """Some rows of a table, at even distances."""

    table: int
    first_row: int
    height: int
    stride: int = 1


class Part(NamedTuple):
    """What one rank has of a table."""

    name: str
    span: Span
    shape: TableShape
    tier: Tier
    trained: bool
    row_bytes: int
    height_declared: bool
    recorded: int  # the rows that the trace uses
    used: int  # those that the whole job uses

    @property
    def rows(self) -> int:
        """Those that take space."""
        return self.span.height if self.height_declared else self.used


@dataclass(frozen=True, kw_only=True)
class Cache:
    """A rank's tables that lie wholly in HBM are one of these too, with no rows of cache."""

    rank: int
    parts: tuple[Part, ...]
    job_steps: int | None  # None if the job is the trace
    heights_declared: bool  # of all the job's tables
    shape: TableShape  # of its widest part
    row_bytes: int
    cache_rows: int = 0
    l2_rows: int = 0
    l2_bytes: int = 0
    replayed_rows: int | None = None  # in a replay's store, in place of its tables'

    @property
    def spans(self) -> tuple[Span, ...]:
        return tuple(part.span for part in self.parts)

    @property
    def height(self) -> int:
        return sum(part.span.height for part in self.parts)

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def used_rows(self) -> int:
        return sum(part.used for part in self.parts)

    @property
    def rows_on_drive(self) -> int:
        return sum(part.rows for part in self.parts if part.tier.on_drive)

    @property
    def writes_to_drive(self) -> bool:
        return any(part.tier.on_drive and part.trained for part in self.parts)

    def table_bytes(self, memory: str) -> int:
        """Of the tables that lie in that memory, each at its own width."""
        return sum(part.rows * part.row_bytes for part in self.parts if part.tier.memory == memory)

    def table_names(self) -> list[str]:
        return [part.name for part in self.parts]

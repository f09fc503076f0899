"""A prepared trace: deduplicated and numbered once, so that every run works on flat arrays."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sim.support.scratch import pieces, scratch_zeros
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import kernel


@dataclass(frozen=True, kw_only=True)
class Table:
    name: str
    features: list[str]
    lookups: int
    distinct_rows: int
    height: int
    height_declared: bool
    numeric: bool  # its IDs are its row numbers
    dim: int | None = None
    rank: int | None = None
    dtype: str | None = None
    pooling: str | None = None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a trace was read, so that the user can check that."""

    format: str
    files: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # each column, and why
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """What is known of all the rows, where a trace keeps only some.

    A few hot rows make up most of these sums, so a sample's own would vary widely.
    """

    rate: float
    step_lookups: Array
    step_rows: Array
    table_uses: Array  # the sum over the steps of its distinct rows


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Trace:
    """Get one from `sim.read_trace`, and pass it in place of a path to read it only once.

    Step s has the distinct rows `rows[starts[s]:starts[s + 1]]`, by first appearance, table by
    table; `counts` has their lookups. A row is a position in `keys` and in `row_tables`.

    With a `sample` those arrays hold only the sampled rows, while `tables` and all sizes are of
    the whole trace.
    """

    rows: Array
    counts: Array
    starts: Array
    keys: Array
    row_tables: Array
    tables: list[Table]
    reading: Reading
    samples: int | None  # a log of single lookups has none
    skipped_lookups: int
    step_time_ms: float | None = None
    world_size: int | None = None  # of the job that recorded it
    ranks_per_host: int | None = None  # likewise
    optimizer: str | None = None  # likewise
    sharding: str | None = None  # likewise
    rebatched: bool = False  # its global batch was chosen, and is not that job's
    batch_size: int | None = None  # None if its steps differ in their samples
    sample: Sample | None = None
    raw_ids: Array | None = None
    """Each row's ID as it was read, or its text's hash. A whole trace has them if its keys do not
    tell them, so that it can be sampled as its file would be."""

    @property
    def rate(self) -> float:
        return self.sample.rate if self.sample else 1

    @property
    def kept_share(self) -> float:
        """Of the distinct rows. It is not quite `rate` where more is known, such as a height."""
        return len(self.keys) / self.distinct_rows if len(self.keys) else self.rate

    @cached_property
    def miniature(self) -> "Trace":
        """The rows that it keeps, as if they were all."""
        if not self.sample:
            return self
        distinct, lookups = (
            self.by_table(each).tolist() for each in (None, self.uses(lookups=True))
        )
        tables = [
            replace(table, lookups=lookups[at], distinct_rows=distinct[at])
            for at, table in enumerate(self.tables)
        ]
        return replace(self, tables=tables, sample=None)

    def require_whole(self, purpose: str) -> None:
        if self.sample:
            raise InputError(
                f"{purpose} needs a whole trace, and this is a sample of {self.rate:g} of its rows"
            )

    def first_steps(self, steps: int) -> "Trace":
        """It keeps all its keys, and its `tables` stay those of the whole."""
        if steps >= self.steps:
            return self
        end = self.starts[steps]
        return replace(
            self, rows=self.rows[:end], counts=self.counts[:end], starts=self.starts[: steps + 1]
        )

    @property
    def steps(self) -> int:
        return len(self.starts) - 1

    @property
    def lookups(self) -> int:
        return sum(table.lookups for table in self.tables)

    @property
    def distinct_rows(self) -> int:
        return sum(table.distinct_rows for table in self.tables) if self.sample else len(self.keys)

    @property
    def declared_rows(self) -> int | None:
        declared = all(table.height_declared for table in self.tables)
        return sum(table.height for table in self.tables) if declared else None

    def span(self, step: int) -> slice:
        return slice(int(self.starts[step]), int(self.starts[step + 1]))

    def uses(self, first: int = 0, stop: int | None = None, *, lookups: bool = False) -> Array:
        """For each row, how many of those steps use it, or how many lookups it has in them."""
        span = slice(self.starts[first], self.starts[self.steps if stop is None else stop])
        uses = np.zeros(len(self.keys), np.int64)
        _count_uses(self.rows[span], self.counts[span if lookups else slice(0)], uses)
        return uses

    def by_table(self, amounts: Array | None) -> Array:
        """Sums of what each row has, or else the count of rows."""
        return np.bincount(self.row_tables, amounts, len(self.tables)).astype(np.int64)

    def table_uses(self) -> Array:
        return self.sample.table_uses if self.sample else self._table_uses

    @cached_property
    def _table_uses(self) -> Array:
        return self.by_table(self.uses())

    def step_rows(self, part: slice) -> Array:
        if self.sample:
            return self.sample.step_rows[part]
        return np.diff(self.starts[part.start : part.stop + 1])

    def unique_indices(self, first: int = 0) -> int:
        if self.sample:
            return int(self.sample.step_rows[first : self.steps].sum())
        return len(self.rows) - int(self.starts[first])

    def step_lookups(self) -> Array:
        return self.sample.step_lookups[: self.steps] if self.sample else self._step_lookups

    @cached_property
    def _step_lookups(self) -> Array:
        sums = scratch_zeros(self.steps, np.int64)
        _sum_steps(self.counts, self.starts, sums)
        return sums

    @cached_property
    def next_steps(self) -> Array:
        """Beside `rows`: the step that next uses the row, or `steps` if none does."""
        next_steps = scratch_zeros(len(self.rows), np.uint32)
        upcoming = np.full(len(self.keys), self.steps, np.uint32)
        _find_next_steps(self.rows, self.starts, upcoming, next_steps)
        return next_steps

    def most_pinned(self, depth: int) -> int:
        """The most distinct rows that `depth + 1` consecutive steps hold."""
        if depth == 0:
            return max(int(self.step_rows(part).max()) for part in pieces(0, self.steps))
        if depth not in self._pinned:
            holders = np.zeros(len(self.keys), np.uint32)
            most, added = _most_pinned(self.rows, self.starts, min(depth, self.steps), holders)
            if self.sample:  # its peak is mostly noise, unlike its mean
                most = self.most_pinned(0) + round(added / self.rate)
            self._pinned[depth] = most
        return self._pinned[depth]

    @cached_property
    def _pinned(self) -> dict[int, int]:
        return {}

    def to_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "samples": self.samples,
            "batch_size": self.batch_size,
            "lookups": self.lookups,
            "skipped_lookups": self.skipped_lookups,
            "unique_indices": self.unique_indices(),
            "distinct_rows": self.distinct_rows,
            "declared_rows": self.declared_rows,
            "step_time_ms": self.step_time_ms,
            "sample": self.sample and self.rate,
            "tables": [asdict(table) for table in self.tables],
            **asdict(self.reading),
        }

    def __repr__(self) -> str:
        return f"<Trace of {self.steps} steps, {self.lookups} lookups, {self.distinct_rows} rows>"


@kernel
def _find_next_steps(rows: Array, starts: Array, upcoming: Array, next_steps: Array) -> None:
    for step in range(len(starts) - 2, -1, -1):
        for at in range(starts[step], starts[step + 1]):
            next_steps[at] = upcoming[rows[at]]
            upcoming[rows[at]] = step


@kernel
def _most_pinned(rows: Array, starts: Array, depth: int, holders: Array) -> tuple[int, float]:
    """The peak, and the mean of what the earlier steps add to the newest one."""
    pinned = most = added = 0
    for step in range(len(starts) - 1):
        for row in rows[starts[step] : starts[step + 1]]:
            pinned += holders[row] == 0
            holders[row] += 1
        most = max(most, pinned)
        if step >= min(depth, len(starts) - 2):
            added += pinned - (starts[step + 1] - starts[step])
        if step >= depth:
            for row in rows[starts[step - depth] : starts[step - depth + 1]]:
                holders[row] -= 1
                pinned -= holders[row] == 0
    return most, added / max(len(starts) - 1 - depth, 1)


@kernel
def _count_uses(rows: Array, weights: Array, uses: Array) -> None:
    for at in range(len(rows)):
        uses[rows[at]] += weights[at] if len(weights) else 1


@kernel
def _sum_steps(counts: Array, starts: Array, sums: Array) -> None:
    for step in range(len(sums)):
        for count in counts[starts[step] : starts[step + 1]]:
            sums[step] += count

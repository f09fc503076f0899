"""What a format's reader gives: named columns of cells, a batch of samples at a time."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sim.support.names import Names
from sim.tables import TableSpec
from ssdcache.arrays import Array

# About this many cells make a batch: enough to hide Python, and few enough to stay small.
BATCH_CELLS = 2**21


class Jagged(NamedTuple):
    """Sample i has `values[offsets[i]:offsets[i + 1]]`."""

    values: Array
    offsets: Array


class Runs(NamedTuple):
    """Lists in only some of the samples: `values[i]` is of sample `sample_of[i]`, which ascends."""

    values: Array
    sample_of: Array


class Batch(NamedTuple):
    """Each column is a numpy array with a sample to a row, a `Jagged`, `Runs` or Arrow array."""

    samples: int
    columns: list[Any]


@dataclass(kw_only=True)
class Sheet:
    names: list[str]
    read: Callable[[list[int]], Generator[Batch, None, None]]
    """Streams the columns at those positions. It may be called more than once."""

    not_ids: dict[str, str] = field(default_factory=dict)
    """Columns that the format knows to hold something else, and what."""

    all_ids: bool = False
    """The other columns hold IDs, whatever their names and values suggest."""

    list_separators: dict[str, str] = field(default_factory=dict)
    """Columns whose type the file gives, and what divides their cells."""

    prunes: bool = False
    """An ID of -1 stands for no lookup, as in FBGEMM."""

    headless: bool = False
    """The names are only positions, so they say nothing of what the columns hold."""

    lines: list[str] = field(default_factory=list)
    """The first samples as they are written, if the file is text."""

    other_readings: dict[str, str] = field(default_factory=dict)
    """Flags that would divide its lines in another way, and when to give them."""

    partitions: list[str] = field(default_factory=list)
    """The columns that come from the names of the file's folders, outermost first."""

    heights: dict[str, int] = field(default_factory=dict)
    dims: dict[str, int] = field(default_factory=dict)
    tables: list[TableSpec] = field(default_factory=list)
    """Tables that the file declares whole, where `heights` and `dims` are by column."""

    step_time_ms: float | None = None
    world_size: int | None = None
    ranks_per_host: int | None = None
    optimizer: str | None = None
    sharding: str | None = None
    for_ranks: "Callable[[int], Sheet] | None" = None
    """The same batches of single ranks, with that many to a step."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Input(NamedTuple):
    format: str
    name: str  # for messages
    open: Callable[[], Sheet]
    path: Path | None = None  # of its file, or of one of them if they lie in one folder


def read_named(sheet: Sheet, names: list[str]) -> closing[Generator[Batch, None, None]]:
    return closing(sheet.read(list(map(Names(sheet.names).position, names))))


def first_batch(sheet: Sheet, names: list[str]) -> Batch:
    with read_named(sheet, names) as batches:
        return next((batch for batch in batches if batch.samples), Batch(0, []))


def guess_warning(guess: str, choices: dict[str, str]) -> str:
    """Each choice is flags that end the warning, and when to give them."""
    return f"{guess}. Give {', or '.join(f'{flags} {when}' for flags, when in choices.items())}."


def batch_slices(samples: int, cells_per_sample: float) -> Iterator[slice]:
    size = max(int(BATCH_CELLS / max(cells_per_sample, 8)), 1)
    return (slice(start, min(start + size, samples)) for start in range(0, samples, size))

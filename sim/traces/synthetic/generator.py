"""Seeded synthetic traces: Zipf popularity, any pooling, and a hot set that can drift or jump."""

import json
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sim.support.files import writing
from sim.support.progress import Progress, silent
from sim.traces.formats.parquet import METADATA_KEY
from sim.traces.formats.sheet import Batch, Jagged, Sheet, batch_slices
from ssdcache.arrays import Array
from ssdcache.recorder import as_arrow

# From this rank on, fewer than one draw in a hundred million would be rejected.
_ALWAYS_ACCEPTED = 2**14
_SCATTER = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, kw_only=True)
class FeatureModel:
    """Rank r, from 0, is `heavy_hitters[r]` likely or, past those, in proportion to (r + q)^-s."""

    name: str
    height: int
    skew: float
    offset: float = 1.0
    heavy_hitters: tuple[float, ...] = ()
    pooling: float = 1
    pooling_spread: float = 0
    draw_lengths: Callable[[np.random.Generator, int], Array] | None = None
    """Another law for the bags' lengths than a normal one, whose mean is about `pooling`."""
    dim: int | None = None


@dataclass(frozen=True, kw_only=True)
class SyntheticJob:
    features: Sequence[FeatureModel]
    steps: int
    batch_size: int
    drift: float = 0
    """How many new rows enter each table at the top of its ranking, a step."""
    shift_at: int | None = None
    """The step at which every table's hot set is replaced."""
    scatter: bool = True
    """Spread the hot rows over the table, as hashing does. Otherwise an ID is its rank."""
    seed: int = 0

    def sheet(self) -> Sheet:
        """The columns are `step`, then the features."""

        def read(positions: list[int]) -> Generator[Batch, None, None]:
            for batch in self._batches():
                yield Batch(batch.samples, [batch.columns[position] for position in positions])

        return Sheet(
            names=["step", *(feature.name for feature in self.features)],
            read=read,
            all_ids=True,
            heights={feature.name: feature.height for feature in self.features},
            dims={feature.name: feature.dim for feature in self.features if feature.dim},
            notes=["synthetic"],
        )

    def _batches(self) -> Generator[Batch, None, None]:
        randoms = [np.random.default_rng([self.seed, at]) for at in range(len(self.features))]
        cells = sum(feature.pooling + 1 for feature in self.features)
        for part in batch_slices(self.steps * self.batch_size, cells):
            steps = np.arange(part.start, part.stop) // self.batch_size
            columns = [
                self._draw(f, random, steps)
                for f, random in zip(self.features, randoms, strict=True)
            ]
            yield Batch(len(steps), [steps, *columns])

    def _draw(
        self, feature: FeatureModel, random: np.random.Generator, steps: Array
    ) -> Array | Jagged:
        one_hot = feature.pooling == 1 and not (feature.pooling_spread or feature.draw_lengths)
        lengths = None if one_hot else _lengths(feature, random, len(steps))
        steps = steps if lengths is None else np.repeat(steps, lengths)
        ids = _ranks(feature, random, len(steps)) - (steps * self.drift).astype(np.int64)
        if self.shift_at is not None:
            ids += (steps >= self.shift_at) * (feature.height // 2)
        ids %= feature.height
        if self.scatter:
            ids = ids * _multiplier(feature.height) % feature.height
        return ids if lengths is None else Jagged(ids, np.concatenate([[0], np.cumsum(lengths)]))


def save_parquet(workload: SyntheticJob, path: Path, progress: Progress = silent) -> None:
    def column(values: Array | Jagged) -> object:
        if isinstance(values, Jagged):
            return pa.LargeListArray.from_arrays(as_arrow(values.offsets), as_arrow(values.values))
        return as_arrow(values)

    sheet = workload.sheet()
    metadata = {METADATA_KEY: json.dumps({"heights": sheet.heights, "dims": sheet.dims})}
    with writing(path) as draft, ExitStack() as stack:
        writer, file = None, stack.enter_context(draft.open("wb"))
        for batch in sheet.read(list(range(len(sheet.names)))):
            table = pa.Table.from_arrays(
                list(map(column, batch.columns)), sheet.names, metadata=metadata
            )
            writer = writer or stack.enter_context(
                pq.ParquetWriter(file, table.schema, write_page_checksum=True)
            )
            writer.write_table(table)
            progress("Generating", int(batch.columns[0][-1]) + 1, workload.steps)


def _lengths(feature: FeatureModel, random: np.random.Generator, samples: int) -> Array:
    if feature.draw_lengths:
        return feature.draw_lengths(random, samples)
    drawn = random.normal(feature.pooling, feature.pooling_spread, samples)
    # Rounded at random, so that a fractional pooling factor holds on average.
    return np.maximum(np.floor(drawn + random.random(samples)), 0).astype(np.int64)


def _ranks(feature: FeatureModel, random: np.random.Generator, count: int) -> Array:
    heavy = np.array(feature.heavy_hitters[: feature.height])
    if not len(heavy):
        return _zipf(feature, 0, random, count)
    bounds = np.cumsum(heavy)
    ranks = np.searchsorted(
        bounds / (bounds[-1] if len(heavy) == feature.height else 1), random.random(count)
    )
    in_tail = ranks == len(heavy)
    ranks[in_tail] = _zipf(feature, len(heavy), random, int(in_tail.sum()))
    return ranks


def _zipf(feature: FeatureModel, first: int, random: np.random.Generator, count: int) -> Array:
    """Exact draws from `first` on, by rejection-inversion (Hörmann and Derflinger)."""
    power, offset = 1 - feature.skew, feature.offset

    def area(rank: Any) -> Any:
        logarithm = np.log(rank + offset)
        return np.expm1(power * logarithm) / power if power else logarithm

    def rank_at(covered: Array) -> Any:
        return np.exp(np.log1p(power * covered) / power if power else covered) - offset

    low, high = area(first + 0.5) - (first + offset) ** -feature.skew, area(feature.height - 0.5)
    ranks, waiting = np.empty(count, np.int64), np.arange(count)
    while len(waiting):
        covered = random.uniform(low, high, len(waiting))
        exact = rank_at(covered)
        drawn = np.clip(np.rint(exact), first, feature.height - 1)
        ranks[waiting] = drawn
        # Only the low end of a rank's strip can lie outside its probability.
        doubtful = np.flatnonzero((exact < drawn) & (drawn < _ALWAYS_ACCEPTED))
        rank = drawn[doubtful]
        waiting = waiting[
            doubtful[
                covered[doubtful] < area(rank + 0.5) - (rank + offset) ** -feature.skew - 1e-12
            ]
        ]
    return ranks


def _multiplier(height: int) -> int:
    """Coprime with the height, so that it permutes the IDs, and too small to overflow."""
    multiplier = max(min(int(height * _SCATTER), 2**62 // height), 1)
    while math.gcd(multiplier, height) > 1:
        multiplier += 1
    return multiplier

"""Lookups on their way from a reader to the preparing pass, with their IDs as int64."""

from typing import NamedTuple

import numpy as np

from ssdcache.arrays import Array


class Feature(NamedTuple):
    ids: Array
    sample_of: Array | None  # the sample of each ID, ascending; None if each has exactly one

    def cuts(self, samples: Array) -> Array:
        """Where in `ids` each of those samples starts."""
        return samples if self.sample_of is None else np.searchsorted(self.sample_of, samples)

    def each_sample(self) -> Array:
        return np.arange(len(self.ids)) if self.sample_of is None else self.sample_of

    def part(self, samples: slice) -> "Feature":
        inside = slice(*self.cuts(np.array([samples.start, samples.stop])))
        sample_of = None if self.sample_of is None else self.sample_of[inside] - samples.start
        return Feature(self.ids[inside], sample_of)

    def where(self, keep: Array) -> "Feature":
        return self if keep.all() else Feature(self.ids[keep], self.each_sample()[keep])


class Block(NamedTuple):
    """Consecutive samples."""

    samples: int
    features: dict[str, Feature]
    steps: Array | None  # each sample's label in the step column


class Steps(NamedTuple):
    """One feature over consecutive whole steps, which `bounds` cut out of the joined `parts`."""

    parts: list[Array]
    bounds: Array


class Chunk(NamedTuple):
    steps: int
    features: dict[str, Steps]

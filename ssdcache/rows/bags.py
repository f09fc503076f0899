"""How the keys of a lookup are grouped into bags, and where each bag lies in the result."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ssdcache.arrays import Array, as_floats, as_offsets
from ssdcache.checks import one_of
from ssdcache.errors import InputError
from ssdcache.jit.methods import inline_methods

NO_WEIGHTS = np.empty(0, np.float32)


@inline_methods
class Bags(NamedTuple):
    """Feature by feature, a bag for each sample. The result has a row for each sample.

    A feature fills the columns from `columns[f]` up to the next one's, and so uses that many of a
    row's weights.
    """

    offsets: Array
    weights: Array  # one for each lookup, or none
    columns: Array
    means: Array  # by feature
    samples: int

    def weight(self, lookup: int) -> Any:
        return self.weights[lookup] if len(self.weights) else np.float32(1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.samples, int(self.columns[-1])


def some_features(bags: Bags, first: int, stop: int) -> tuple[slice, slice, Bags]:
    """Their lookups, their columns of the result, and their own bags."""
    offsets = bags.offsets[first * bags.samples : stop * bags.samples + 1]
    columns, lookups = bags.columns[first : stop + 1], slice(offsets[0], offsets[-1])
    own = Bags(
        offsets - offsets[0],
        bags.weights[lookups],
        columns - columns[0],
        bags.means[first:stop],
        bags.samples,
    )
    return lookups, slice(columns[0], columns[-1]), own


def checked_bags(
    lookups: int,
    offsets: ArrayLike | None,
    weights: ArrayLike | None,
    dims: list[int],
    poolings: list[str],
) -> Bags:
    """Without `offsets`, each lookup is a bag. The arrays are copied: gradients come later."""
    means = np.array([one_of("pooling", each, ("sum", "mean")) == "mean" for each in poolings])
    bounds = np.arange(lookups + 1) if offsets is None else as_offsets(offsets, lookups)
    if weights is not None and means.any():
        raise InputError("per-sample weights need sum pooling, not mean")
    scales = NO_WEIGHTS if weights is None else as_floats("weights", weights, (lookups,)).copy()
    return Bags(bounds, scales, np.cumsum([0, *dims]), means, (len(bounds) - 1) // len(dims))

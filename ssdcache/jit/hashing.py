"""The 64-bit hash behind sets, shards, directories and seeded noise."""

from typing import Any

import numpy as np

from ssdcache.jit.decorators import inline

_SHIFT = np.uint64(33)
_FIRST = np.uint64(0xFF51AFD7ED558CCD)
_SECOND = np.uint64(0xC4CEB9FE1A85EC53)


@inline
def mix(word: Any) -> Any:
    """MurmurHash3's finaliser, of a uint64 or an array of them.

    FBGEMM's sets and the store's format both rest on it, so it can never change.
    """
    word = (word ^ (word >> _SHIFT)) * _FIRST
    word = (word ^ (word >> _SHIFT)) * _SECOND
    return word ^ (word >> _SHIFT)


@inline
def mix_pair(first: Any, second: Any) -> Any:
    """A hash of two integers."""
    return mix(mix(np.uint64(first) + _FIRST) + np.uint64(second))


@inline
def home_bucket(key: Any, buckets: int) -> Any:
    """Where probing starts in a hash table whose size is a power of two."""
    return np.int64(mix(np.uint64(key))) & (buckets - 1)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()

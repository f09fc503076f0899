"""A user's prefetcher, which knows rows by their keys."""

from copy import deepcopy
from typing import Any

import numpy as np

from ssdcache.arrays import Array, as_integers
from ssdcache.errors import Error
from ssdcache.planner.prefetchers import FromFile, Prefetch, Seen


class Custom:
    def __init__(self, name: str, prefetcher: Any) -> None:
        self._name = name
        self._prefetcher = prefetcher

    def extras(self, step: Seen) -> tuple[Array, int]:
        keys, hits = step.keys[step.rows], np.ones(len(step.rows), bool)
        hits[step.misses] = False
        self._call("observe", keys.copy(), hits)
        if hasattr(self._prefetcher, "keep"):
            step.keep(step.rows_of(self._call("keep", keys.copy())))
        rows = step.rows_of(self._call("predict", keys))
        return rows, len(rows)

    def _call(self, method: str, *arguments: Array) -> Array:
        try:
            keys = getattr(self._prefetcher, method, lambda *_: None)(*arguments)
            return as_integers("its keys", [] if keys is None or method == "observe" else keys)
        except Exception as error:
            raise Error(f"the prefetcher {self._name} failed: {error!r}") from error


def create(prefetch: Prefetch) -> Custom:
    own = prefetch.custom
    return Custom(prefetch.name, own.create() if isinstance(own, FromFile) else deepcopy(own))

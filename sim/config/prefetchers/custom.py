"""A user's prefetcher. Only keys that occur somewhere in the trace can be fetched."""

from copy import deepcopy
from typing import Any

import numpy as np

from sim.config.prefetchers import Prefetch
from sim.traces.trace import Trace
from ssdcache.arrays import Array, as_integers
from ssdcache.errors import Error


class Custom:
    def __init__(self, trace: Trace, prefetcher: Any) -> None:
        self.unknown_keys = 0
        self._trace = trace
        self._prefetcher = deepcopy(prefetcher)
        self._rows = np.argsort(trace.keys).astype(np.uint32)
        self._keys = np.append(trace.keys[self._rows], np.iinfo(np.int64).max)

    def extras(self, step: int) -> tuple[Array, int]:
        present = self._trace.keys[self._trace.rows[self._trace.span(step)]]
        try:
            keys = as_integers("its keys", self._prefetcher.predict(present))
        except Exception as error:
            raise Error(f"the prefetcher {self._prefetcher.name} failed: {error!r}") from error
        places = np.searchsorted(self._keys, keys)
        known = (self._keys[places] == keys) & (places < len(self._rows))
        self.unknown_keys += len(keys) - int(known.sum())
        return self._rows[places[known]], len(keys)


def create(trace: Trace, prefetch: Prefetch) -> Custom:
    return Custom(trace, prefetch.custom)

"""A small store with known rows."""

import numpy as np

from ssdcache import EmbeddingCache

ROWS = np.arange(8000, dtype=np.float32).reshape(2000, 4)


def opened(folder, **options):
    return EmbeddingCache(folder, **{"dim": 4, "cache_rows": 32} | options)


def subtract_one(cache, keys):
    cache.lookup(keys).update(np.ones((len(keys), 4)), lr=1)


def filled(folder):
    with opened(folder) as cache:
        cache.import_rows(range(2000), ROWS)
    return folder

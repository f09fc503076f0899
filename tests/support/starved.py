"""A training job on this library that logs its statistics, and that can be starved."""

import logging
import time

import numpy as np

import sim
from ssdcache import EmbeddingCache, LoggingReporter


def diagnosed_job(
    folder, batches, *, stored=0, dim=64, step_ms=0, every=10, fbgemm_names=False, **cache
):
    """The first `stored` rows are on the drive before it starts."""
    folder.mkdir()
    logger, handler = logging.Logger("job"), logging.FileHandler(folder / "train.log")
    logger.addHandler(handler)
    if stored:
        settings = cache.get("store")
        with EmbeddingCache(folder / "rows", dim=dim, cache_rows=32, store=settings) as empty:
            empty.import_rows(np.arange(stored), np.ones((stored, dim), np.float32))
    reporters = [LoggingReporter(logger, fbgemm_names=fbgemm_names)]
    with EmbeddingCache(
        folder / "rows", dim=dim, reporters=reporters, report_every=every, **cache
    ) as job:
        for step in job.steps(batches):
            step.update(step.lookup(), lr=0.01)
            time.sleep(step_ms / 1e3)
    handler.close()
    return sim.diagnose(folder / "train.log")

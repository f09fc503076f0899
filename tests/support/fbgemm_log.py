"""Logs as FBGEMM writes them, by its own reporter and its classes' own reporting methods.

The kernels that count and the store that times need a GPU, so their figures are passed in.
"""

import logging
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.tbe.monitoring import StdLogStatsReporterConfig
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags, training

COUNTERS = [
    *("requested_indices", "unique_indices", "unique_misses"),
    *("conflict_unique_misses", "conflict_misses"),
]


@contextmanager
def messages():
    """What is logged meanwhile."""
    found, handler, root = [], logging.Handler(), logging.getLogger()
    handler.emit = lambda record: found.append(record.getMessage())
    before = root.handlers, root.level
    root.handlers = [handler]
    root.setLevel(logging.INFO)
    try:
        yield found
    finally:
        root.handlers = before[0]
        root.setLevel(before[1])


def counts(requested=4000, unique=1000, misses=20, conflicts=0):
    """A step's counters, in the order of `COUNTERS`."""
    return [requested, unique, misses, conflicts, conflicts]


class Ssd(SSDTableBatchedEmbeddingBags):
    """Times are in microseconds. With `prefetch_us` it runs without the pipeline."""

    def __init__(self, every=10, number=0, dim=128, prefetch_us=None, io_us=30, **clocks):
        torch.nn.Module.__init__(self)
        self.stats_reporter = StdLogStatsReporterConfig(every).create_reporter()
        self.backend_type = training.BackendType.SSD
        self.step = self.last_reported_step = 0
        self.last_reported_ssd_stats = []
        self.ssd_cache_stats = torch.zeros(6, dtype=torch.int64)
        self.lxu_cache_weights, self.cache_row_dim = torch.zeros(1, dim), dim
        self.prefetch_parallel_stream_cnt, self.prefetch_duration_us = 2, (-1, 2, 0)
        self.l1_hit_rate_stats_name = f"ssd_tbe.prefetch.tbe_id{number}.l1_hit_rate_pct"
        self.l2_num_cache_misses_stats_name = f"l2_cache.perf.get.tbe_id{number}.num_cache_misses"
        self.l2_num_cache_lookups_stats_name = f"l2_cache.perf.get.tbe_id{number}.num_lookups"
        self.l2_num_cache_evictions_stats_name = (
            f"l2_cache.perf.tbe_id{number}.num_l2_cache_evictions"
        )
        self.l2_cache_free_mem_stats_name = f"l2_cache.mem.tbe_id{number}.free_mem_bytes"
        self.l2_cache_capacity_stats_name = f"l2_cache.mem.tbe_id{number}.capacity_bytes"
        l2 = [clocks.pop(name, 0.0) for name in ("l2_misses", "l2_lookups", "get_us")]
        l2 += [0.0, clocks.pop("write_wait_us", 0.0), *[0.0] * 10]
        assert not clocks
        self._ssd_db = SimpleNamespace(
            get_rocksdb_io_duration=lambda step, _: [float(io_us), 0.0, 9.0, 2.0, 0.0][
                : step and 5
            ],
            get_mem_usage=lambda: [0, 74160, 146272, 0],
            get_l2cache_perf=lambda step, _: l2 if step else [],
        )
        self.lazy_init_thread, self._prefetch_us = None, prefetch_us

    def run(self, counters, reports=True):
        if self._prefetch_us and self.step and self.stats_reporter.should_report(self.step):
            # The GPU's timing of the last sampled step is picked up only now.
            sampled = self.step - self.stats_reporter.report_interval
            for share in (1, 0.5):
                duration_ms = share * self._prefetch_us / 1e3 * (1 if sampled else 50)
                self._report_duration(sampled, duration_ms, "tbe.prefetch_duration_us", "us")
        self.ssd_cache_stats += torch.tensor([1, *counters[:3], 0, counters[4]])
        if reports:
            self._report_kv_backend_stats()
        self.step += 1


class Uvm:
    """With `prefetch_ms` it runs under the pipeline, and so is a prefetch ahead."""

    def __init__(self, every=10, tables=("t",), dim=128, prefetch_ms=None, wait_ms=0.0, passes=1):
        self.module = module = SplitTableBatchedEmbeddingBagsCodegen(
            [(8, dim, EmbeddingLocation.HOST, ComputeDevice.CPU)] * len(tables),
            table_names=list(tables),
            stats_reporter_config=StdLogStatsReporterConfig(every),
            gather_uvm_cache_stats=True,
        )
        module.lxu_cache_weights, module.max_D_cache = torch.zeros(1, dim), dim
        module.uvm_cache_stats = torch.zeros(6, dtype=torch.int64)
        self._prefetch_ms, self._wait_ms, self._passes = prefetch_ms, wait_ms, passes

    def run(self, counters, reports=True):
        module = self.module
        if self._prefetch_ms and not module.step:
            self._prefetch(counters)
        module.step += 1
        module._report_tbe_mem_usage()
        self._prefetch(counters)
        if self._prefetch_ms and module.stats_reporter.should_report(module.step):
            module._report_duration(module.step, self._prefetch_ms, "total_prefetch_duration")
            module._report_duration(module.step, self._wait_ms, "bwd_wait_for_prefetch")

    def _prefetch(self, counters):
        self.module._report_io_size_count("prefetch_input", torch.empty(counters[0]))
        self.module.uvm_cache_stats += torch.tensor([self._passes, *counters])
        self.module._report_uvm_cache_stats()


def logged(*caches, steps=61, reports=True):
    """The messages of one process, in which each cache comes with its counters for every step.

    Those are the same for all steps, or a function of the step.
    """
    with messages() as found:
        for step in range(steps):
            for cache, counters in caches:
                cache.run(counters(step) if callable(counters) else counters, reports)
    return found

"""Our predictions for TorchRec's `prefetch_emo` benchmark, whose times on GPUs are published."""

import numpy as np
import pytest

import sim

pytestmark = pytest.mark.long
HEIGHT, DIM, RANKS, SAMPLES, POOLING, STEPS = 10**7, 512, 2, 32_768, 30, 10
STEP_MS = 285.5  # as published, with every table in HBM


@pytest.fixture(scope="module")
def trace():
    """Its one offloaded table. A first pass over the batches warms the caches."""
    lookups = RANKS * SAMPLES * POOLING
    ids = np.random.default_rng(0).integers(0, HEIGHT, STEPS * lookups)
    return sim.read_trace(np.tile(ids, 2), batch_size=lookups, table_rows=[HEIGHT])


@pytest.mark.parametrize("factor", [0.2, 0.4])
def test_prefetch_emo(report, trace, factor):
    runs = sim.simulate(
        trace,
        stack="torchrec-uvm",
        dim=DIM,
        ranks=RANKS,
        sharding="row",
        load_factor=factor,
        step_time=f"{STEP_MS}ms",
        warmup=STEPS,
        link=["50GB/s", "25GB/s"],
        jobs=1,
    ).runs

    def forward_ms(run):
        """What the link adds, for the lookups whose rows found no room in L1."""
        moved = run.totals.conflict_misses / (STEPS * RANKS) * run.config.row_bytes
        return f"{1e3 * moved / run.config.link_bytes_per_second:.1f}"

    def prefetch_ms(run):
        return f"{run.totals.prefetch_duration_ms / STEPS:.0f}"

    def efficiency(run):
        return " to ".join(dict.fromkeys(f"{end:.2f}" for end in run.ranges["offload_efficiency"]))

    report(f"The forward lookup at {factor}, ms", *map(forward_ms, runs))
    report(f"The prefetch at {factor}, ms", *map(prefetch_ms, runs))
    report(f"The efficiency at {factor}", *map(efficiency, runs))

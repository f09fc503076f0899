"""What somebody who chooses between stacks, or between tiers, relies on."""

import pytest

import sim
from tests.support.traces import zipf_ids

HEIGHTS = [200_000, 20_000, 500]


@pytest.fixture(scope="module")
def trace():
    return sim.read_trace(zipf_ids(0, 60_000, HEIGHTS), batch_size=400, table_rows=HEIGHTS)


def test_stacks_are_compared_under_one_optimizer(trace):
    runs = sim.simulate(trace, stack="ssdcache,torchrec-uvm,torchrec-ssd").runs
    assert {run.config.optimizer for run in runs} == {"rowwise_adagrad"}


def test_what_fits_in_hbm_includes_the_optimizer_s_state(trace):
    adam = {"stack": "torchrec-uvm", "optimizer": "adam", "hbm_budget": "128MiB"}
    [run] = sim.simulate(trace, place="hbm:1000", cache=5000, **adam).runs
    assert run.totals.hbm_bytes <= 128 * 2**20 and "hbm" in run.config.placement.values()
    ssd = {"stack": "torchrec-ssd", "optimizer": "rowwise_adagrad", "dim": 4, "hit_rate": 0.5}
    for budget, fits in (("4MiB", False), ("5MiB", True)):
        assert sim.tune(trace, hbm_budget=budget, **ssd).side_by_side[0].setup.fits == fits


def test_tables_beyond_the_dram_need_an_ssd(trace):
    tuning = sim.tune(trace, stack="torchrec-uvm", hit_rate=0.5, dram_budget="64MiB")
    assert tuning.ssd_needed and tuning.closest.totals.hit_rate >= 0.5


def test_one_shard_wears_one_drive(trace):
    def lives(shards):
        runs = sim.simulate(trace, stack="torchrec-ssd", cache=2000, drives="1,4", shards=shards)
        return [run.totals.ssd_life_days for run in runs.runs]

    assert lives(1)[0] == lives(1)[1] and lives(4)[1] == pytest.approx(4 * lives(4)[0])


def test_memory_keeps_its_parts_when_no_table_is_cached(trace):
    cached, resident = (sim.simulate(trace, place=p).runs[0] for p in (None, "hbm:inf"))
    for kind, parts in cached.memory.items():
        assert parts.keys() == resident.memory[kind].keys()

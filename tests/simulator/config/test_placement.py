"""Tiers, ranks and hosts."""

import numpy as np
import pytest

import sim
from sim.config.placement import Scores, parse_rule
from ssdcache import InputError
from tests.support.traces import run_of, zipf_ids

HEIGHTS = [1_000_000, 4096, 3]
IDS = zipf_ids(0, 3200, HEIGHTS)


def read(columns=(0, 1, 2)):
    return sim.read_trace(
        IDS, batch_size=64, columns=columns, table_rows=[HEIGHTS[c] for c in columns]
    )


@pytest.fixture(scope="module")
def trace():
    return read()


@pytest.mark.parametrize(
    ("options", "tiers"),
    [
        ({}, "ssd ssd ssd"),
        ({"place": "hbm:0-2MiB:inf"}, "ssd ssd hbm"),
        ({"place": "hbm:0-2097153B:inf"}, "ssd hbm hbm"),
        ({"place": "readonly:inf"}, "ssd ssd ssd"),
        ({"place": "readonly:inf", "frozen": "1"}, "ssd readonly ssd"),
        ({"place": "readonly:inf", "mode": "infer"}, "readonly readonly readonly"),
        ({"place": "dram:infer:20", "frozen": "0"}, "dram ssd ssd"),
        ({"place": ["dram:20", "dram:1MiB-4MiB:0"]}, "dram ssd dram"),
        ({"place": ["dram:5", "ssd:train:1GB-,0-2kB:1"]}, "ssd ssd dram"),
        ({"place": ["hbm:30", "dram:20"], "hbm_budget": "3MiB"}, "dram hbm hbm"),
        (
            {"place": ["hbm:30", "dram:20"], "hbm_budget": "1MiB", "dram_budget": "100MiB"},
            "ssd dram hbm",
        ),
    ],
)
def test_tables_go_where_the_scores_say(trace, options, tiers):
    assert " ".join(run_of(trace, cache=256, **options).config.placement.values()) == tiers


def test_a_rule_that_gives_only_a_score_invents_no_support():
    assert Scores([parse_rule("readonly:inf")]).resolved() == [
        {"operation": "train", "from_bytes": 0, "to_bytes": None, "tiers": {"ssd": 10}},
        {
            "operation": "infer",
            "from_bytes": 0,
            "to_bytes": None,
            "tiers": {"readonly": "inf", "ssd": 10},
        },
    ]


@pytest.mark.parametrize(
    "rule",
    [
        "readonly:train:5",
        "tape:5",
        "hbm",
        "hbm:-1",
        "hbm:nan",
        "hbm:1MiB:5",
        "hbm:2MiB-1MiB:5",
        "hbm:0-100:5",
        "hbm::5",
        "hbm:0-1kB:train:5",
        "ssd:0",
    ],
)
def test_a_bad_rule_is_quoted(trace, rule):
    with pytest.raises(InputError) as refusal:
        run_of(trace, place=rule)
    assert repr(rule) in str(refusal.value)


@pytest.mark.parametrize("prefetch", ["none", "lookahead:2", "window:4", "history:10"])
def test_a_resident_table_never_enters_the_cache(trace, prefetch):
    placed = run_of(trace, cache=256, prefetch=prefetch, place="hbm:0-1MiB:inf").totals
    without = run_of(read((0, 1)), cache=256, prefetch=prefetch).totals
    for name in ("unique_misses", "rows_read", "rows_written"):
        assert placed[name] == without[name]
    assert placed.hbm_bytes == without.hbm_bytes + 3 * 512
    assert (placed.requested_indices, placed.unique_indices) == (IDS.size, len(trace.rows))


def test_tables_in_dram_miss_but_spare_the_drive(trace):
    plain = run_of(trace, cache=256, details=True)
    placed = run_of(trace, cache=256, place="dram:1MiB-4MiB:inf")
    own = plain.tables[1]
    assert placed.totals.unique_misses == plain.totals.unique_misses
    assert placed.totals.rows_read == plain.totals.rows_read - own.unique_misses
    assert placed.totals.rows_written == plain.totals.rows_written - own.rows_written
    assert placed.memory["dram"]["dram_tables_bytes"] == 4096 * 512


def test_a_frozen_table_is_never_written(trace):
    tables = run_of(trace, cache=256, frozen="0", details=True).tables
    assert tables[0].rows_written == 0 < tables[1].rows_written


def test_each_rank_of_table_sharding_is_a_run_on_its_own_tables(trace):
    run = run_of(trace, cache=128, ranks=2)
    assert run.config.table_ranks == {"0": 0, "1": 1, "2": 1}
    alone = [run_of(read(columns), cache=128).totals for columns in ((0,), (1, 2))]
    assert [rank.unique_misses for rank in run.ranks] == [each.unique_misses for each in alone]
    assert run.totals.rows_written == sum(each.rows_written for each in alone)
    assert run.totals.imbalance == 2 * alone[0].rows_read / run.totals.rows_read


def test_row_sharding_uses_contiguous_blocks():
    ids = np.random.default_rng(0).integers(0, 1000, 5000)
    run = run_of(
        sim.read_trace(ids, batch_size=50, table_rows=1000), cache=64, ranks=3, sharding="row"
    )
    for rank, found in enumerate(run.ranks):
        steps = [step[step // 334 == rank] - 334 * rank for step in ids.reshape(-1, 50)]
        assert found.unique_misses == run_of(steps, cache=64).totals.unique_misses


@pytest.mark.parametrize(("per_host", "stall_ms"), [(1, 30), (2, 40)])
def test_a_step_waits_for_the_slowest_rank_and_hosts_share_drives(tmp_path, per_host, stall_ms):
    (tmp_path / "drive.toml").write_text("read_iops = 1000")
    trace = sim.read_trace({"a": np.arange(600).reshape(-1, 3), "b": np.arange(200)}, batch_size=10)
    run = run_of(trace, ranks=2, ranks_per_host=per_host, device=tmp_path / "drive.toml")
    assert run.steps["stall_ms"] == pytest.approx(stall_ms)
    assert len(run.hosts) == 2 // per_host


def test_ranks_with_nothing_to_cache(trace):
    for options in ({"ranks": 5}, {"place": "hbm:inf"}):
        assert not any(run.error for run in sim.simulate(trace, policy="all", **options).runs)
        assert sim.tune(trace, hit_rate=0.2, **options).recommendation

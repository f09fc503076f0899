import json
import pickle
import re
from types import SimpleNamespace

import pytest

import sim
from ssdcache import EmbeddingCache, InputError, StoreSettings
from tests.support.traces import keys_by_step, zipf_ids

HEIGHTS = [30_000, 5000, 40]
SLOW = 'read_iops = 40_000\ncapacity = "100GB"\ndwpd = 1\nwarranty_years = 5\n'


@pytest.fixture(scope="module")
def trace():
    return sim.read_trace(zipf_ids(0, 120_000, HEIGHTS), batch_size=400, table_rows=HEIGHTS)


@pytest.fixture
def slow(tmp_path):
    (tmp_path / "slow.toml").write_text(SLOW)
    return {"device": tmp_path / "slow.toml", "step_time": "5ms"}


@pytest.mark.parametrize("policy", ["fbgemm", "s3fifo"])
@pytest.mark.parametrize(
    ("target", "name", "least"),
    [
        ({"hit_rate": 0.7}, "hit_rate", 0.7),
        ({"efficiency": 0.95}, "offload_efficiency", 0.95),
        ({"ssd_life": "100d"}, "ssd_life_days", 100),
    ],
)
def test_the_recommendation_meets_the_target_and_a_smaller_one_does_not(
    trace, slow, policy, target, name, least
):
    tuning = sim.tune(trace, policy=policy, **{"ssd_life": 0} | target, **slow)
    rows, place = tuning.recommendation.config.cache_rows, tuning.recommendation.config.place
    smaller = min(int(rows * 0.98), rows - (32 if policy == "fbgemm" else 1))
    enough, too_small = sim.simulate(
        trace, policy=policy, cache=[rows, smaller], place=place, **slow
    ).runs
    assert (
        enough.totals[name] == tuning.recommendation.totals[name] >= least > too_small.totals[name]
    )
    assert tuning.simulations <= 12


def test_dram_and_drives_buy_hbm_and_are_not_wasted(trace, slow):
    goal, slow["place"] = {"efficiency": 0.95, "ssd_life": 0}, "ssd:inf"
    plain = sim.tune(trace, **goal, **slow).recommendation
    tuning = sim.tune(trace, dram_budget="8MiB", **goal, **slow)
    with_l2 = tuning.recommendation
    assert (
        with_l2.totals.hbm_bytes < plain.totals.hbm_bytes and with_l2.totals.dram_bytes <= 8 * 2**20
    )
    l1_sizes = [point.cache_rows for point in tuning.frontier]
    assert l1_sizes == sorted(l1_sizes, reverse=True) and l1_sizes[0] == plain.config.cache_rows
    striped = sim.tune(trace, drives=64, **goal, **slow).recommendation
    fewer = sim.simulate(
        trace, cache=striped.config.cache_rows, drives=striped.config.drives - 1, **slow
    )
    assert fewer.runs[0].totals.offload_efficiency < 0.95
    assert striped.totals.hbm_bytes >= trace.most_pinned(1) * 512


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"hit_rate": 0.99}, "cold misses cap the hit rate"),
        ({"hit_rate": 0.8, "hbm_budget": "1MiB"}, "best hit rate within the budget"),
        ({"efficiency": 0.99, "step_time": "100us"}, "more than the drives can serve"),
        ({"ssd_life": "500y"}, "this trace can fill and turn over"),
        ({"hit_rate": 0.01, "hbm_budget": "64KiB"}, "over the budget"),
    ],
)
def test_it_says_why_nothing_meets_the_target(trace, slow, options, reason):
    tuning = sim.tune(trace, **slow | {"place": "ssd:inf", "drives": 1} | options)
    assert tuning.recommendation is None and tuning.closest and reason in tuning.verdict


def test_it_says_when_no_ssd_is_needed(trace):
    assert sim.tune(trace, hit_rate=0.5).ssd_needed
    assert "No SSD is needed" in sim.tune(trace, hit_rate=0.5, hbm_budget="1GiB").verdict


def test_fbgemm_s_settings_build_a_cache_as_large(trace):
    tuning = sim.tune(trace, hit_rate=0.7)
    [cache] = tuning.settings.caches
    assert cache.fbgemm["cache_sets"] * 32 == tuning.recommendation.config.cache_rows


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize(
    "flags", ["", "--policy s3fifo --prefetch lookahead:3 --queue-depth 7", "--prefetch none"]
)
def test_the_library_s_settings_meet_the_target_in_the_library(trace, cli, tmp_path, flags):
    sim.convert(trace, tmp_path / "t")
    flags += " --warmup 0 --place ssd:inf"
    cli("tune", tmp_path / "t", "--hit-rate", 0.6, *flags.split())
    [line] = re.findall(r"# In EmbeddingCache.*?: (.*)", cli.out)
    of_cache = eval(f"dict({line})", {"StoreSettings": StoreSettings})
    windows = []
    watching = {"reporters": [SimpleNamespace(report=windows.append)], "report_every": trace.steps}
    with EmbeddingCache(tmp_path / "rows", dim=4, **watching, **of_cache) as cache:
        for step in cache.steps(keys_by_step(trace)):
            step.lookup()
    assert [0.6 <= window.hit_rate < 0.61 for window in windows] == [True]
    assert ("store" in of_cache) == ("--queue-depth" in flags)


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize(
    ("flags", "lacks"),
    [
        ("--policy static", "the static policy"),
        ("--policy belady", "the belady policy"),
        ("--admit-after 2", "an admission filter"),
        ("--warm-start 100", "a warm start"),
        ("--place dram:1MiB-4MiB:inf", "in DRAM"),
        ("--stack torchrec-uvm --policy lru", "the lru policy"),
    ],
)
def test_no_settings_are_printed_for_software_that_cannot_run_them(
    trace, cli, tmp_path, flags, lacks
):
    sim.convert(trace, tmp_path / "t")
    shown = cli("tune", tmp_path / "t", "--hit-rate", 0.55, *flags.split())
    assert lacks in shown.partition("cannot do this today")[2]
    assert lacks in shown.partition("Recommended")[0].partition("cannot run that today")[2]
    assert not re.search("cache_rows=|cache_sets|load_factor=", shown)


def test_the_settings_name_the_tables_that_they_leave_out(trace, cli, tmp_path):
    sim.convert(trace, tmp_path / "t")
    shown = cli("tune", tmp_path / "t", "--hit-rate", 0.7, "--place", "hbm:0-4MiB:inf")
    assert "in HBM, out of the cache: 1, 2 # In EmbeddingCache" in shown


def test_it_chooses_among_the_values_of_a_list_and_names_its_choice(trace):
    job = {"stack": "torchrec-ssd", "efficiency": 0.95, "step_time": "1ms"}
    both, eight = (sim.tune(trace, shards=shards, **job) for shards in ("1,8", 8))
    assert [run.config.shards for run in both.runs] == [1, 8] and "--shards 8" in both.verdict
    assert both.recommendation.totals == eight.recommendation.totals
    assert "--shards 1" in [other.change for other in both.alternatives]
    with pytest.raises(InputError, match="tune takes one --dtype"):
        sim.tune(trace, dtype="fp16,fp32", **job)


def test_a_proposed_rule_saves_what_it_promises(tmp_path):
    (tmp_path / "tables.toml").write_text("[0]\ndim = 256\n[1]\ndim = 4\n")
    trace = sim.read_trace(
        zipf_ids(1, 40_000, [30_000, 2000]), batch_size=200, tables=tmp_path / "tables.toml"
    )
    tuning = sim.tune(trace, hit_rate=0.7)
    [proposal] = [point for point in tuning.alternatives if point.place]
    [run] = sim.simulate(trace, cache=proposal.cache_rows, place=proposal.place).runs
    assert run.totals.hit_rate >= 0.7
    assert (
        tuning.recommendation.totals.hbm_bytes - run.totals.hbm_bytes
        == proposal.saves_hbm_bytes
        > 0
    )


def test_the_export_for_torchrec_and_the_exit_status(cli, tmp_path):
    (tmp_path / "ids.txt").write_text("\n".join("01012301233"))
    flags = (
        "--batch-size",
        1,
        "--table-rows",
        4,
        "--place",
        "ssd:inf",
        "--export",
        tmp_path / "stats.json",
    )
    assert (
        cli.json("tune", tmp_path / "ids.txt", "--hit-rate", 0.99, *flags, status=1)[
            "recommendation"
        ]
        is None
    )
    assert json.loads((tmp_path / "stats.json").read_text())["0"] == {
        "cacheability": pytest.approx((10 + 8 + 8 + 0) / 11 / 4),
        "expected_lookups": 1,
        "mrc_hist_counts": [1, 2, 0, 4 + 4],
        "height": 4,
    }


@pytest.mark.parametrize(
    ("options", "words"),
    [({}, "give a target"), ({"efficiency": 0.9}, "step-time"), ({"hit_rate": 90}, "at most 1")],
)
def test_bad_targets(trace, options, words):
    with pytest.raises(InputError, match=words):
        sim.tune(trace, **options)


def test_a_tuning_can_be_pickled(trace):
    tuning = sim.tune(trace, hit_rate=0.5, jobs=1, progress=lambda *_: None)
    copy = pickle.loads(pickle.dumps(tuning))
    assert copy.to_dict() == tuning.to_dict() and copy.offload_stats() == tuning.offload_stats()

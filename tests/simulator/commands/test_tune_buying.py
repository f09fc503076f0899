"""What `tune` recommends to somebody who has to pay for it."""

import itertools
import re
import shlex

import pytest

import sim
from sim.search.prices import EXAMPLE
from ssdcache import InputError
from tests.support.traces import zipf_ids

HEIGHTS = [30_000, 5000, 40]
DRIVE = 'read_iops = {}\ncapacity = "100GB"\ndwpd = 1\nwarranty_years = 5\n'
PRICES = "hbm_per_gib = {}\ndram_per_gib = 1000\nyears = 1\n[drives]\nslow = 10\nfast = 35\n"


@pytest.fixture(scope="module")
def trace():
    return sim.read_trace(zipf_ids(0, 120_000, HEIGHTS), batch_size=400, table_rows=HEIGHTS)


@pytest.fixture
def job(tmp_path):
    for name, iops in (("slow", 20_000), ("fast", 45_000)):
        (tmp_path / f"{name}.toml").write_text(DRIVE.format(iops))
    return {"device": [tmp_path / "slow.toml", tmp_path / "fast.toml"], "step_time": "5ms"}


def test_l1_holds_the_steps_in_flight_unless_less_is_asked_for(trace):
    easy = {"efficiency": 0.95, "step_time": "50ms", "place": "ssd:inf"}
    tuning, in_flight = sim.tune(trace, **easy), trace.most_pinned(1)
    assert in_flight <= tuning.recommendation.config.cache_rows < in_flight + 32
    assert not any("do not fit" in warning for warning in tuning.warnings)
    assert not any("--policy" in point.change for point in tuning.alternatives)
    assert sim.tune(trace, min_cache=1, **easy).recommendation.config.cache_rows == 32


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("hbm_price", [300, 30_000])
def test_no_setup_on_a_grid_is_cheaper(trace, job, tmp_path, hbm_price):
    (tmp_path / "prices.toml").write_text(PRICES.format(hbm_price))
    goal = {"efficiency": 0.95, "ssd_life": 0, "minimize": "cost"}
    tuning = sim.tune(trace, prices=tmp_path / "prices.toml", drives=6, **goal, **job)

    def cost(run):
        each = 10 if "slow.toml" in run.config.device else 35
        drives = run.config.drives * each * max(365 / run.totals.ssd_life_days, 1)
        return drives + (run.totals.hbm_bytes * hbm_price + run.totals.dram_bytes * 1000) / 2**30

    sizes = {"cache": [1024, 2048, 4096, 8192, 12_000], "l2": [0, 4000, 8000]}
    grid = sim.simulate(trace, drives=[1, 2, 3, 4, 5, 6], **sizes, **job).runs
    good = [r for r in grid if r.totals.offload_efficiency >= 0.95 and r.totals.ssd_life_days]
    assert tuning.cost.total == pytest.approx(cost(tuning.recommendation))
    assert tuning.cost.total <= 1.03 * min(map(cost, good))


def test_each_line_of_the_trade_off_meets_the_target_and_buys_something(trace, job):
    job |= {"device": job["device"][0], "place": "ssd:inf"}
    least_hbm, fewest = (
        sim.tune(
            trace, efficiency=0.95, ssd_life=0, drives=8, hbm_budget="4MiB", minimize=goal, **job
        )
        for goal in ("hbm", "drives")
    )
    points = least_hbm.trade_off
    assert len(points) > 2 and points[-1].chosen and fewest.trade_off[0].chosen
    for fewer, more in itertools.pairwise(points):
        assert fewer.drives < more.drives and fewer.hbm_bytes > more.hbm_bytes
    for point in points:
        [run] = sim.simulate(trace, cache=point.cache_rows, drives=point.drives, **job).runs
        assert run.totals.offload_efficiency >= 0.95


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        ("--hit-rate 0.8 --hbm-budget 1MiB", "best hit rate", "--hbm-budget"),
        (
            "--efficiency 0.95 --step-time 0.3ms --hbm-budget 1MiB --queue-depth 32 --ssd-life 0",
            "in flight",
            "--queue-depth",
        ),
        ("--ssd-life 5y --step-time 5ms --hbm-budget 1MiB --drives 1", "drive lasts", "--drives"),
        (
            "--efficiency 0.99 --step-time 5ms --prefetch none --place ssd:inf",
            "lookahead",
            "--prefetch",
        ),
        (
            "--hit-rate 0.5 --stack torchrec-uvm --dram-budget 1MiB --hbm-budget 4MiB",
            "need an SSD",
            "--dram-budget",
        ),
        (
            "--efficiency 0.95 --step-time 1ms --hbm-budget 1MiB --device optane "
            "--stack torchrec-ssd --shards 1",
            "one thread for each shard",
            "--shards",
        ),
    ],
)
def test_each_remedy_brings_a_recommendation(trace, cli, tmp_path, flags, cause, remedy):
    sim.convert(trace, tmp_path / "t")
    command = ["tune", tmp_path / "t", *flags.split()]
    tuning = cli.json(*command, status=1)
    changes = [point["change"] for point in tuning["remedies"]]
    assert cause in tuning["verdict"] and any(remedy in change for change in changes)
    for change in changes:
        assert cli.json(*command, *shlex.split(change))["recommendation"], change


def test_the_drives_hold_the_store(trace):
    huge = sim.read_trace(zipf_ids(0, 4000, [10**9]), batch_size=100, table_rows=[10**9])
    assert sim.tune(huge, hit_rate=0.05, device="optane").recommendation.config.drives == 4
    tuning = sim.tune(huge, hit_rate=0.05, device="optane", drives=1)
    assert "fills 4 drives" in tuning.verdict and tuning.remedies[0].change == "--drives 4"


def test_a_search_led_by_a_sample_is_exact_all_the_same():
    large = sim.read_trace(zipf_ids(0, 700_000, [10**7]), batch_size=4000)
    tuning = sim.tune(large, hit_rate=0.4)
    rows = tuning.recommendation.config.cache_rows
    enough, smaller = sim.simulate(large, cache=[rows, rows * 98 // 100]).runs
    assert large.distinct_rows > 2**17 and tuning.simulations <= 6
    assert enough.totals == tuning.recommendation.totals
    assert enough.totals.hit_rate >= 0.4 > smaller.totals.hit_rate


def test_a_sample_spares_sizing_the_ranks_trials_but_no_saving(monkeypatch):
    heights = [400_000, 100_000, 30_000]
    trace = sim.read_trace(zipf_ids(0, 120_000, heights), batch_size=400, table_rows=heights)
    goal = {"hit_rate": 0.4, "ranks": 3, "place": "ssd:inf"}
    monkeypatch.setattr("sim.traces.sampling._GUIDING_ROWS", 8000)
    guided = sim.tune(trace, **goal)
    monkeypatch.setattr("sim.search.ranks._ruled_out", lambda *_: False)
    thorough = sim.tune(trace, **goal)
    assert guided.simulations < thorough.simulations
    assert guided.recommendation.caches == thorough.recommendation.caches


def test_the_example_prices_say_that_they_are_assumed(trace):
    tuning = sim.tune(trace, hit_rate=0.5, step_time="9ms", prices="example", device="qlc,sata")
    assert "assumed prices" in tuning.verdict and tuning.cost.basis == "assumed"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("hbm_per_gib = 300", "hbm_per_gib = '$300'", "plain number"),
        ("hbm_per_gib = 300", "hbm = 300", "unknown key 'hbm'"),
        ("dram_per_gib = 5", "", "lacks dram_per_gib"),
        ("pcie4-tlc = 900", "", "no price for pcie4-tlc"),
        ("pcie4-tlc = 900", "pcie4-tlc = 1,900", "line 12"),
        ("years = 5", "years = -1", "from 0"),
    ],
)
def test_bad_prices(trace, tmp_path, old, new, words):
    (tmp_path / "p.toml").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=words):
        sim.tune(trace, hit_rate=0.5, step_time="9ms", prices=tmp_path / "p.toml")


@pytest.mark.parametrize("tier", ["dram", "hbm"])
def test_no_drive_is_bought_for_tables_in_memory(trace, tier):
    options = {"place": f"{tier}:inf", "prices": "example", "minimize": "cost"}
    tuning = sim.tune(trace, efficiency=0.9, step_time="5ms", **options)
    assert tuning.recommendation.config.drives == tuning.cost.drives == 0
    assert "drive" not in tuning.verdict and "0 rows" not in tuning.verdict.replace("00 rows", "")


def test_a_life_beyond_the_trace_asks_for_the_length_of_the_job(trace):
    tuning = sim.tune(trace, ssd_life="1000y", step_time="0.1ms")
    assert not tuning.recommendation
    assert tuning.verdict.startswith("The trace is too short") and "--job-length" in tuning.verdict


def test_dram_is_named_where_it_is_cheaper_than_a_drive(trace):
    tuning = sim.tune(trace, efficiency=0.9, step_time="5ms", minimize="cost", prices="example")
    assert not tuning.ssd_needed and "less than the drives" in tuning.verdict


def test_a_sample_that_is_too_thin_for_the_budget_is_named():
    sample = sim.read_trace(zipf_ids(0, 120_000, HEIGHTS), batch_size=100, sample="1/16")
    tuning = sim.tune(sample, hit_rate=0.3, hbm_budget="1MiB")
    assert not tuning.recommendation and "Raise --sample" in " ".join(tuning.warnings)


def test_more_shards_are_named_where_they_would_save_most_of_the_hbm(trace):
    job = {"stack": "torchrec-ssd", "efficiency": 0.95, "step_time": "1ms", "job_steps": 10**5}
    one, eight = (sim.tune(trace, shards=shards, **job) for shards in (1, 8))
    [saving] = (point for point in one.alternatives if point.change == "--shards 8")
    assert saving.hbm_bytes == pytest.approx(eight.recommendation.totals.hbm_bytes, rel=0.05)
    assert "With --shards 8" in one.verdict


def test_rows_of_several_widths_are_recommended_in_bytes(tmp_path):
    (tmp_path / "tables.toml").write_text(
        "[a]\ndim = 16\nheight = 30000\n[b]\ndim = 64\nheight = 5000\n"
    )
    ids = dict(zip("ab", zipf_ids(0, 40_000, HEIGHTS[:2]).T, strict=True))
    mixed = sim.read_trace(ids, batch_size=400, tables=tmp_path / "tables.toml")
    tuning = sim.tune(mixed, stack="torchrec-uvm", ranks=2, hit_rate=0.5)
    size = re.search(r"an L1 of ([\d.]+ \w+)", tuning.verdict)[1]
    [run] = sim.simulate(mixed, stack="torchrec-uvm", ranks=2, cache=size).runs
    assert run.totals.hit_rate == pytest.approx(tuning.recommendation.totals.hit_rate, abs=0.01)


def test_a_budget_that_the_pad_would_exceed_hides_no_remedy(trace):
    goal = {"efficiency": 0.99, "step_time": "0.3ms", "hbm_budget": "700KiB"}
    tuning = sim.tune(trace, **goal)
    assert tuning.closest.totals.hbm_bytes <= 700 * 1024
    assert tuning.remedies and all(point.meets for point in tuning.remedies)

"""What `tune` decides unasked: each rank's size, placement, shards and the drives' life."""

import numpy as np
import pytest

import sim
from sim.search.prices import EXAMPLE
from ssdcache.errors import InputError
from tests.support.traces import zipf_ids

# By name: height, dim and lookups in a sample.
TABLES = {"user": (10**8, 64, 1), "item": (5 * 10**7, 128, 12), "country": (200, 16, 1)}
JOB = {"ranks": 3, "step_time": "4ms", "job_length": "24h"}
SSD = JOB | {"stack": "torchrec-ssd", "efficiency": 0.95}
FIVE_YEARS = 5 * 365


def read(folder, tables, samples=12_000):
    (folder / "tables.toml").write_text(
        "".join(f"[{name}]\nheight = {h}\ndim = {dim}\n" for name, (h, dim, _) in tables.items())
    )
    ids = {
        name: zipf_ids(seed, samples, [height] * bag)
        for seed, (name, (height, _, bag)) in enumerate(tables.items())
    }
    return sim.read_trace(ids, batch_size=200, tables=folder / "tables.toml")


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return read(tmp_path_factory.mktemp("job"), TABLES)


@pytest.fixture(scope="module")
def tuning(trace):
    return sim.tune(trace, prices="example", **SSD)


def test_each_rank_gets_its_own_size_and_a_tiny_table_stays_in_hbm(tuning):
    run = tuning.recommendation
    l1 = {cache.tables[0]: cache.cache_rows * cache.row_bytes for cache in run.caches}
    assert run.config.placement == {"user": "ssd", "item": "ssd", "country": "hbm"}
    assert 4 * l1["user"] < l1["item"]
    assert all(cache.cache_rows >= cache.pinned_rows for cache in run.caches)
    assert run.cautious("offload_efficiency") >= 0.95


def test_the_rule_that_it_wrote_places_the_tables_as_it_did(trace, tuning):
    config = tuning.recommendation.config
    [run] = sim.simulate(trace, stack="torchrec-ssd", place=config.place, cache="9MiB", **JOB).runs
    assert run.config.placement == config.placement


def test_a_small_table_that_is_hardly_used_stays_cached_beside_a_larger_hot_one(tmp_path):
    (tmp_path / "tables.toml").write_text("[cold]\nheight = 900\n[hot]\nheight = 1000\n")
    ids = {"cold": np.zeros(40_000, int), "hot": np.random.default_rng(0).integers(0, 1000, 40_000)}
    trace = sim.read_trace(ids, batch_size=100, tables=tmp_path / "tables.toml")
    run = sim.tune(trace, hit_rate=0.995).recommendation
    assert run.config.placement == {"cold": "ssd", "hot": "hbm"}


def test_tables_of_unknown_height_and_those_that_the_user_placed_are_left_alone(trace):
    unknown = sim.read_trace(zipf_ids(0, 20_000, [10**6, 5]), batch_size=200)
    for each, options in ((unknown, {}), (trace, {"place": "ssd:inf"})):
        run = sim.tune(each, hit_rate=0.3, **options).recommendation
        assert set(run.config.placement.values()) == {"ssd"}


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("stack", ["torchrec-ssd", "ssdcache"])
def test_no_cache_is_larger_than_its_tables(trace, stack):
    options = SSD | {"stack": stack, "place": "ssd:inf", "dram_budget": "200GiB", "drives": 1}
    run = sim.tune(trace, **options | {"hbm_budget": "2GiB"}).recommendation
    assert run.config.l2_rows
    for cache in run.caches:
        assert max(cache.cache_rows, cache.l2_rows) <= cache.declared_rows


def test_it_searches_the_shards_unless_they_are_given(trace, tuning):
    run, one = tuning.recommendation, sim.tune(trace, shards=1, **SSD).best
    assert 1 < run.config.shards < 32 and f"--shards {run.config.shards}" in tuning.verdict
    assert one.config.shards == 1 and one.totals.hbm_bytes > 3 * run.totals.hbm_bytes


def test_it_searches_the_library_s_reader_threads(trace):
    job = {"efficiency": 0.95, "step_time": "3ms", "ssd_life": 0}
    free, given = (sim.tune(trace, **job, **more) for more in ({}, {"queue_depth": 32}))
    assert free.recommendation.config.queue_depth > 32 == given.best.config.queue_depth
    assert free.settings.caches[0].library["read_threads"] == free.best.config.queue_depth


def test_the_drives_outlast_the_default_life_which_the_verdict_states(trace, tuning):
    careless = sim.tune(trace, ssd_life=0, **SSD).recommendation
    assert tuning.recommendation.cautious("ssd_life_days") >= FIVE_YEARS
    assert careless.totals.ssd_life_days < FIVE_YEARS and "--ssd-life of 5 years" in tuning.verdict


def test_a_short_trace_does_not_hide_wear_from_the_default_life(trace):
    job = {"step_time": "4ms", "place": "ssd:inf"}
    config = sim.tune(trace, hit_rate=0.32, **job).recommendation.config
    [whole] = sim.simulate(
        trace, cache=config.cache_rows, drives=config.drives, job_length="24h", **job
    ).runs
    assert config.drives > 1 and whole.totals.ssd_life_days >= FIVE_YEARS


def test_where_the_default_life_is_out_of_reach_it_says_how_to_change_it(trace):
    tuning = sim.tune(trace, drives=1, hbm_budget="450MiB", **SSD)
    assert not tuning.recommendation and "--ssd-life sets another" in tuning.verdict


@pytest.mark.exhaustive
def test_no_drive_is_bought_to_save_a_little_hbm(trace):
    job = SSD | {"ssd_life": "40y"}
    run = sim.tune(trace, drives=64, **job).recommendation
    fewer = sim.tune(trace, drives=run.config.drives - 1, **job).recommendation
    assert run.totals.hbm_bytes < 0.98 * fewer.totals.hbm_bytes


def test_a_slow_start_is_what_a_short_job_of_that_setup_shows(trace):
    job = {"stack": "torchrec-ssd", "shards": 1, "drives": 1, "step_time": "4ms"}
    tuning = sim.tune(trace, efficiency=0.95, job_length="24h", **job)
    start, config = tuning.slow_start, tuning.recommendation.config
    [run] = sim.simulate(
        trace, cache=f"{config.l1_bytes}B", place=config.place, job_steps=start.steps, **job
    ).runs
    speed = start.figures["offload_efficiency"]
    assert speed == pytest.approx(run.cautious("offload_efficiency"), abs=0.03) and speed < 0.9
    assert start.duration_ms == pytest.approx(4 * start.steps / speed)
    assert 0 < start.restart_cost_ms < start.duration_ms - 4 * start.steps
    assert "It starts slowly" in tuning.verdict and "each restart costs" in tuning.verdict


def test_side_by_side_has_what_tune_finds_for_each_stack(trace, tuning):
    in_hbm, uvm, ssd = tuning.side_by_side
    alone = sim.tune(
        trace, prices="example", **SSD | {"stack": "torchrec-uvm", "optimizer": "rowwise_adagrad"}
    )
    assert in_hbm.setup.hbm_bytes == 10**8 * (64 * 4 + 4) and in_hbm.cost.stalls == 0
    assert (uvm.setup.hbm_bytes, uvm.cost) == (alone.best.totals.hbm_bytes, alone.cost)
    assert ssd.setup.chosen and alone.side_by_side[2].setup.drives == ssd.setup.drives
    speed = alone.best.cautious("offload_efficiency")
    assert uvm.cost.stalls == pytest.approx(3 * 24_000 * (1 / speed - 1)) and speed < 1


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize(("dram_price", "better"), [(1, True), (500, False)])
def test_the_verdict_names_an_option_that_is_plainly_better(trace, tmp_path, dram_price, better):
    prices = EXAMPLE.read_text().replace("dram_per_gib = 5", f"dram_per_gib = {dram_price}")
    (tmp_path / "prices.toml").write_text(prices)
    tuning = sim.tune(trace, prices=tmp_path / "prices.toml", **SSD)
    assert (
        ("--stack torchrec-uvm is plainly better" in tuning.verdict) == better != tuning.ssd_needed
    )


def test_a_stack_that_cannot_run_the_optimizer_is_shown_as_such(trace):
    tuning = sim.tune(trace, **SSD | {"stack": "torchrec-uvm", "optimizer": "sgd"})
    assert "cannot run sgd" in tuning.side_by_side[2].refusal


def test_the_report_has_a_line_for_each_rank_and_the_page_has_the_prices(trace, cli, tmp_path):
    sim.convert(trace, tmp_path / "t")
    flags = [
        word for k, v in (SSD | {"ranks": 6}).items() for word in (f"--{k.replace('_', '-')}", v)
    ]
    shown = cli(
        "tune", tmp_path / "t", *flags, "--prices", "example", "--html", tmp_path / "p.html"
    )
    page = (tmp_path / "p.html").read_text()
    assert "3-5 none" in shown and "KeyValueParams" not in shown and "KeyValueParams" in page
    assert "Speed kept over the job" in page and "as recorded" not in page
    assert "900 for a pcie4-tlc drive" in page and "Cost over 5 years" in page


def flags_as_options(flags):
    words = flags.split()
    return {a[2:].replace("-", "_"): b for a, b in zip(words[::2], words[1::2], strict=True)}


@pytest.mark.exhaustive
def test_a_budget_that_holds_each_rank_s_own_size_is_enough(trace):
    job = SSD | {"drives": 3}
    hbm = sim.tune(trace, **job).recommendation.totals.hbm_bytes
    run = sim.tune(trace, hbm_budget=f"{hbm + hbm // 25}B", **job).recommendation
    assert run.totals.hbm_bytes <= hbm + hbm // 25


def test_no_line_of_the_trade_off_repeats_the_chosen_hardware(tuning):
    drives = [point.drives for point in tuning.trade_off]
    assert len(drives) == len(set(drives)) > 1


@pytest.mark.exhaustive
def test_ranks_are_not_given_more_hbm_for_nothing(tmp_path):
    tables = {f"t{n}": (h, 128, 1) for n, h in enumerate([4 * 10**7] * 3 + [3 * 10**6])}
    run = sim.tune(read(tmp_path, tables), **SSD | {"ranks": 4, "step_time": "8ms"}).recommendation
    l1 = {cache.tables[0]: cache.cache_rows for cache in run.caches}
    assert l1["t3"] <= l1["t0"]


@pytest.mark.exhaustive
def test_asking_for_the_example_s_costs_changes_no_hardware(trace, tuning):
    plain, priced = sim.tune(trace, **SSD).best, tuning.best
    assert plain.config.drives == priced.config.drives
    assert plain.totals.hbm_bytes == priced.totals.hbm_bytes


def test_the_verdict_s_cost_is_the_table_s(trace):
    job = JOB | {"stack": "torchrec-uvm", "optimizer": "adam", "efficiency": 0.9}
    tuning = sim.tune(trace, prices="example", **job)
    assert tuning.cost.stalls > 100 and f"{tuning.cost.with_stalls:,.0f} USD" in tuning.verdict


def test_a_price_that_strayed_under_the_drives_is_refused(trace, tmp_path):
    (tmp_path / "prices.toml").write_text(EXAMPLE.read_text() + "gpu = 30_000\n")
    with pytest.raises(InputError, match=r"gpu must stand above \[drives\]"):
        sim.tune(trace, prices=tmp_path / "prices.toml", **SSD)


def test_more_hbm_than_a_gpu_has_is_called_out_with_the_split_that_fits(tmp_path):
    trace = read(tmp_path, {"huge": (3 * 10**10, 16, 1)})
    job = SSD | {"ranks": 2, "step_time": "20ms"}
    tuning = sim.tune(trace, **job)
    assert "does not fit a GPU of 80 GiB" in tuning.verdict
    assert not any(option.setup.fits for option in tuning.side_by_side)
    assert "--sharding row" in [each.change for each in tuning.alternatives]
    assert "--sharding row" in sim.tune(trace, hbm_budget="80GiB", **job).verdict


@pytest.mark.exhaustive(every=3)
@pytest.mark.parametrize(
    "limits",
    [
        {"ranks": 8, "drives": 1, "hbm_budget": "420MiB", "dram_budget": "5GiB"},
        {"drives": 3, "hbm_budget": "400MiB"},
        {"drives": 1, "dram_budget": "5GiB"},
    ],
    ids=str,
)
def test_each_remedy_works_when_it_is_followed(trace, limits):
    remedies = sim.tune(trace, **SSD | limits).remedies
    assert remedies
    for remedy in remedies:
        followed = sim.tune(trace, **SSD | limits | flags_as_options(remedy.change))
        assert followed.recommendation, remedy.change


def test_inference_is_not_told_to_look_ahead(trace):
    job = {"mode": "infer", "step_time": "1ms"}
    tuning = sim.tune(trace, efficiency=0.99, **job)
    [run] = sim.simulate(trace, cache="10%", **job).runs
    assert not tuning.recommendation and "--prefetch" not in tuning.verdict + run.verdict


def test_a_store_that_is_not_trained_needs_no_room_for_old_versions(trace):
    runs = sim.simulate(trace, stack="torchrec-ssd", mode="train,infer").runs
    trained, served = (max(cache.store_bytes for cache in run.caches) for run in runs)
    assert served == pytest.approx(2 / 5 * trained)


@pytest.mark.exhaustive
def test_no_drive_is_bought_for_a_rank_that_is_not_the_fullest(tmp_path):
    """The quiet table's optimizer state is most of the HBM, and no drive makes it smaller."""
    trace = read(tmp_path, TABLES | {"user": (4 * 10**8, 64, 1)})
    run = sim.tune(trace, drives=16, **SSD).recommendation
    fewer = sim.tune(trace, drives=run.config.drives - 1, **SSD).recommendation
    assert run.totals.hbm_bytes < 0.98 * fewer.totals.hbm_bytes

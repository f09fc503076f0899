"""Jobs that repeat their samples, against exact runs of all of them."""

import numpy as np
import pytest

import sim
from sim.forecast.epochs import find_epochs
from tests.simulator.forecast.jobs import BATCH, HEIGHT, KINDS, epochs_of, samples
from tests.support.exhaustive import all_in_ci

EPOCH, EPOCHS = 60 * BATCH + 50, 20
ORDERS = ["same", "shuffled", "dropped"]


def job_of(order, kind="zipf", seed=0):
    random = np.random.default_rng(seed)
    return epochs_of(samples(kind, random, EPOCH), EPOCHS, order, random)


def read(ids, epochs=EPOCHS, **options):
    return sim.read_trace(ids[: int(epochs * EPOCH)], batch_size=BATCH, **options)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["zipf", "distinct", "drifting"])
def test_epochs_are_recognised_once_the_second_has_begun(kind, order):
    ids = job_of(order, kind)
    for trace in (
        *(read(ids, epochs) for epochs in (1.2, 2, 7.5)),
        read(ids, 1.5, sample="1/4"),
        read(ids[EPOCH // 3 :], 2.2),
    ):
        epochs = find_epochs(trace)
        assert epochs.steps == pytest.approx(EPOCH / BATCH, rel=0.06)
        assert (epochs.reshuffled, len(epochs.tables)) == (order != "same", len(trace.tables))
    assert not find_epochs(read(ids, 1)) and not find_epochs(read(ids, 0.7))


def test_no_epochs_are_found_in_new_samples():
    for seed in all_in_ci(range(800), otherwise=range(80)):
        random = np.random.default_rng(seed)
        batch = random.choice([8, 64, 256])
        count = int(batch * 2 ** random.uniform(3, 7))
        ids = samples(KINDS[seed % len(KINDS)], random, count)
        assert not find_epochs(sim.read_trace(ids, batch_size=batch)), seed


@pytest.mark.exhaustive(every=5)
@pytest.mark.parametrize("recorded", [1.3, 2, 3.4])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "options",
    [
        {"policy": "lru", "cache": "20%,90%,98%,110%"},
        {"cache": "20%,90%,120%"},
        {"cache": "10%,40%", "ranks": 2, "sharding": "column", "prefetch": "lookahead:3"},
        {"cache": 600, "l2": [1000, 4000, 10_000], "warm_start": 10},
    ],
    ids=str,
)
def test_the_forecast_is_that_of_the_repeated_job(options, order, recorded):
    ids = job_of(order)
    whole = read(ids)
    truths = sim.simulate(whole, **options).runs
    runs = sim.simulate(read(ids, recorded), job_steps=whole.steps, **options).runs
    for truth, run in zip(truths, runs, strict=True):
        for name in ("unique_misses", "cold_misses", "rows_read", "rows_written", "evictions"):
            near = pytest.approx(truth.totals[name], rel=0.15, abs=whole.distinct_rows / 5)
            assert run.totals[name] == near, name
        low, high = run.ranges["unique_misses"]
        assert 0.97 * low <= truth.totals.unique_misses <= 1.03 * high and high < 1.6 * low
        assert run.forecast.distinct_rows.low <= whole.distinct_rows
        assert whole.distinct_rows <= run.forecast.distinct_rows.high < 1.05 * whole.distinct_rows


@pytest.mark.parametrize("order", ORDERS[:2])
def test_the_curve_falls_where_the_cache_holds_the_epoch(order):
    ids = job_of(order)
    whole = read(ids)
    sizes = [int(share * whole.distinct_rows) for share in (0.3, 0.9, 0.99, 1, 2)]
    truth = sim.mrc(whole, cache=sizes)
    for recorded in (1.3, 3):
        curves = sim.mrc(read(ids, recorded), cache=sizes, job_steps=whole.steps)
        for own, exact in [
            (curves.curve, truth.curve),
            *zip(curves.table_curves.values(), truth.table_curves.values(), strict=True),
        ]:
            expected = pytest.approx([point["unique_misses"] for point in exact], rel=0.1)
            assert [point["unique_misses"] for point in own] == expected


def test_a_table_of_random_negatives_goes_on_growing():
    ids = job_of("shuffled")
    ids[:, 1] = HEIGHT * np.random.default_rng(1).random(len(ids)) ** 6
    whole, options = read(ids), {"cache": [3000, 15_000, HEIGHT], "policy": "lru", "details": True}
    runs = sim.simulate(read(ids, 2.5), job_steps=whole.steps, **options).runs
    for truth, run in zip(sim.simulate(whole, **options).runs, runs, strict=True):
        expected = pytest.approx([table.unique_misses for table in truth.tables], rel=0.3, abs=50)
        assert run.totals.unique_misses == pytest.approx(truth.totals.unique_misses, rel=0.1)
        assert [table.unique_misses for table in run.tables] == expected
        assert run.to_dict()["forecast"]["epochs"]["growing_tables"] == [whole.tables[1].name]


def test_tune_buys_a_cache_for_the_epoch():
    ids, target = job_of("same"), {"hit_rate": 0.9, "policy": "lru"}
    whole = read(ids)
    found = sim.tune(read(ids, 1.5), job_steps=whole.steps, **target).recommendation
    assert found.config.cache_rows == pytest.approx(whole.distinct_rows, rel=0.03)
    [truth] = sim.simulate(whole, cache=found.config.cache_rows, policy="lru").runs
    assert truth.totals.hit_rate >= 0.9


def test_reports_say_what_the_job_is_taken_to_be(cli, tmp_path):
    for order, recorded, words in [
        ("same", 1.5, "repeat an epoch of 60 steps, in the same order."),
        ("dropped", 3, "repeat an epoch of 60 steps, reshuffled."),
        ("same", 1, "if the job goes on to new samples."),
    ]:
        sim.convert(read(job_of(order), recorded), path := tmp_path / f"{order}{recorded}")
        for command in ("simulate", "mrc"):
            printed = " ".join(cli(command, path, "--job-steps", 5000).split())
            assert words in printed and ("Self-test" in printed) == (recorded == 1)

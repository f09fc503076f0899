"""Times and wear, against figures that can be worked out by hand."""

import numpy as np
import pytest

import sim
from sim.config.device import CLASSES, find_device
from ssdcache import InputError

WEARING = 'capacity = "7.68TB"\ndwpd = 1.0\nwarranty_years = 5\n'


@pytest.fixture(scope="module")
def fresh():
    """10,000 new rows in each of 60 steps."""
    return sim.read_trace(np.arange(600_000), batch_size=10_000)


@pytest.fixture
def predict(fresh, tmp_path):
    def run(profile, trace=fresh, **options):
        (tmp_path / "drive.toml").write_text(profile)
        options = {
            "policy": "lru",
            "cache": 100_000,
            "mode": "infer",
            "warmup": 15,
            "step_time": "50ms",
        } | options
        return sim.simulate(trace, device=tmp_path / "drive.toml", **options).runs[0]

    return run


@pytest.mark.parametrize(
    ("step_time", "prefetch", "stall", "efficiency"),
    [
        ("50ms", "none", 100, 1 / 3),
        ("50ms", "lookahead:1", 50, 1 / 2),
        ("50ms", "lookahead:8", 50, 1 / 2),
        ("200ms", "lookahead:1", 0, 1),
    ],
)
def test_the_worked_checks(predict, step_time, prefetch, stall, efficiency):
    run = predict("read_iops = 100_000", step_time=step_time, prefetch=prefetch)
    assert run.steps["prefetch_duration_ms"] == pytest.approx(100)
    assert run.steps["stall_ms"] == pytest.approx(stall)
    assert run.totals.offload_efficiency == pytest.approx(efficiency)
    assert run.totals.late_steps == (45 if stall else 0)


def test_the_worked_wear(predict):
    trace = sim.read_trace(np.arange(1_500_000), batch_size=50_000)
    totals = predict(WEARING, trace, mode="train", warmup=1).totals
    assert totals.steady_from_step == 4
    assert totals.written_bytes_per_day == pytest.approx(44.2368e12)
    assert totals.dwpd == pytest.approx(5.76)
    assert round(totals.ssd_life_days) == round(totals.ssd_life_days_low) == 317
    assert (totals.drives_for_endurance, totals.drives_for_capacity) == (6, None)
    rated = (
        sim.simulate(trace, policy="lru", cache=100_000, step_time="50ms", drives=2).runs[0].totals
    )
    lives = rated.ssd_life_days_low, rated.ssd_life_days, rated.ssd_life_days_high
    assert lives == pytest.approx([2 * 316.84 / factor for factor in (3.1, 3.1, 1)], rel=1e-4)


def test_a_calibrated_profile_wears_by_the_store_and_not_by_the_drive_again(predict):
    """`calibrate` measures a small store. Its older profiles have an upper end of 10."""
    profile = f"{WEARING}calibrated = true\nwrite_amplification = 3\nwrite_amplification_high = 10"
    for gib, amplification in {1: 3, 128: 9.1}.items():
        trace = sim.read_trace(np.arange(600_000), batch_size=10_000, table_rows=[gib * 2**21])
        totals = predict(profile, trace, mode="train").totals
        assert totals.wear_factors["write_amplification"]["value"] == amplification
        assert totals.ssd_life_days_low == totals.ssd_life_days


@pytest.mark.parametrize("sizes", [{"cache": 700_000}, {"cache": 250_000}, {"l2": 400_000}])
def test_a_short_trace_never_makes_a_drive_look_immortal(predict, sizes):
    run = predict(WEARING, mode="train", **sizes)
    for name in (
        "written_bytes_per_day",
        "dwpd",
        "ssd_life_days",
        "drives_for_speed",
        "drives_for_endurance",
    ):
        assert run.totals[name] is None
    assert "too short" in run.verdict


@pytest.mark.parametrize(
    ("profile", "limit", "prefetch_ms"),
    [
        ("read_iops = 100_000\nread_bandwidth = '1GB/s'", "IOPS", 100),
        ("read_iops = 1e6\nread_latency_us = 400\nqueue_depth = 32", "queue depth", 125),
        ("read_bandwidth = '409.6MB/s'\nblock_size = '4KiB'", "bandwidth", 100),
        ("link_bandwidth = '51.2MB/s'", "link", 100),
        ("host_read_us = 7\nhost_row_us = 1", "host CPU", 80),
    ],
)
def test_it_names_what_binds(predict, profile, limit, prefetch_ms):
    run = predict(profile)
    assert run.totals.limited_by == limit
    assert run.steps["prefetch_duration_ms"] == pytest.approx(prefetch_ms)


def test_slow_writes_hold_up_reads(predict):
    run = predict("write_bandwidth = '128MB/s'\nwrite_amplification = 2", mode="train")
    assert run.steps["stall_ms"] == pytest.approx(30)
    assert (run.totals.limited_by, run.totals.drives_for_speed) == ("writes", 2)
    assert (run.totals.drive_utilisation, run.totals.drive_headroom) == pytest.approx((1.6, -0.6))


def test_writes_that_hide_behind_the_step_are_not_blamed(predict):
    run = predict("read_iops = 1e6\nwrite_bandwidth = '128MB/s'", mode="train", prefetch="none")
    assert run.steps["stall_ms"] == pytest.approx(10) and run.totals.limited_by == "IOPS"


def test_drives_stripe_and_demand_does_not_depend_on_them(predict):
    run = predict("read_iops = 100_000", drives=4)
    assert run.steps["prefetch_duration_ms"] == pytest.approx(25)
    assert (run.totals.reads_per_second, run.totals.read_bytes_per_second_p99) == (
        200_000,
        102_400_000,
    )


def test_a_lazy_store_reads_nothing_for_new_rows(predict):
    totals = predict("read_iops = 100_000", init="lazy").totals
    assert (totals.rows_read, totals.stall_ms) == (450_000, 0)


def test_rows_from_l2_cost_the_link(predict):
    trace = sim.read_trace(np.arange(300_000) % 50_000, batch_size=10_000)
    run = predict("link_bandwidth = '512MB/s'\nread_iops = 1000", trace, cache=20_000, l2=50_000)
    assert run.totals.l2_hit_rate == 1
    assert run.steps["prefetch_duration_ms"] == pytest.approx(10)


def test_memory_by_component(predict):
    run = predict("read_iops = 1e6", cache=4000, l2=1000, mode="train")
    memory = run.memory
    assert list(memory["hbm"].values()) == [4000 * 512, 20_000 * 20, 16_000 * 512, 0]
    assert run.totals.hbm_bytes == 20_000 * 532 and run.totals.dram_bytes == sum(
        memory["dram"].values()
    )
    options = {"l2": "1GiB", "stack": "torchrec-ssd", "prefetch": "lookahead:1"}
    fbgemm = predict("read_iops = 1e6", cache=4000, **options).memory["dram"]
    assert (fbgemm["pad_bytes"], fbgemm["l2_bytes"]) == (20_000 * 512, 2**30)


def test_the_knee_is_where_depth_stops_helping(tmp_path):
    (tmp_path / "drive.toml").write_text("read_iops = 10_000")
    sizes = np.tile([1, 1, 1, 1, 1, 1, 1, 290], 20)
    trace = {"step": np.repeat(np.arange(len(sizes)), sizes), "item_id": np.arange(sizes.sum())}
    depths = [f"lookahead:{depth}" for depth in range(6)]
    result = sim.simulate(trace, prefetch=depths, step_time="10ms", device=tmp_path / "drive.toml")
    assert result.to_dict()["knees"] == [{"run": 3, "depth": 3, "depths": list(range(6))}]


@pytest.mark.parametrize(
    "line",
    [
        "read_iop = 5",
        "read_iops = -5",
        "capacity = 7680",
        "capacity = '7680'",
        "read_bandwidth = '-1GB/s'",
        "dwpd = nan",
        "queue_depth = true",
        "read_iops = 'many'",
        "read_iops = 0",
    ],
)
def test_a_bad_profile_is_refused_by_name(predict, line):
    with pytest.raises(InputError, match=line.split()[0]):
        predict(line)


@pytest.mark.parametrize("profile", ["", "format = 1\nblock_size = '4KiB'", "read_latency_us = 0"])
def test_a_profile_that_sets_no_limit_is_refused(predict, profile):
    with pytest.raises(InputError, match="sets no limit"):
        predict(profile)


@pytest.mark.parametrize("name", CLASSES)
def test_a_profile_survives_being_saved(name, tmp_path):
    (tmp_path / "saved.toml").write_text(CLASSES[name].to_toml())
    assert find_device(tmp_path / "saved.toml").profile() == CLASSES[name].profile()


def test_reads_slow_down_in_proportion_to_the_compaction_beside_them(predict):
    profile = "read_iops = 1e5\nserial_read_us = 10\ncalibrated = true\nwrite_amplification = 4\n"

    def slowing(stack):
        quiet, busy = (
            predict(f"{profile}busy_read_factor = {factor}", stack=stack, **training)
            for factor in (1, 2)
        )
        ratio = busy.totals.read_duration_ms / quiet.totals.read_duration_ms
        return ratio, busy.caches[0].write_amplification

    training = {"mode": "train", "policy": "fbgemm"}
    assert slowing("ssdcache") == pytest.approx((2, 4))
    assert slowing("torchrec-ssd") == pytest.approx((1 + 0.86 / 4, 0.86))


CALIBRATED = (
    "read_iops = 1e5\nserial_read_us = 10\nread_latency_us = 2000\ncalibrated = true\n"
    "write_amplification = 4\nhost_read_bandwidth = '512MB/s'\nbusy_read_factor = 2\n"
)


@pytest.mark.parametrize(
    ("options", "read_ms"),
    [
        ({}, 2 + 100),
        ({"dim": 256}, 2 + 110),
        ({"dim": 64}, 2 + 95),
        ({"mode": "train"}, 2 + 200),
        ({"mode": "train", "dim": 256}, 2 + 110 * (1 + 1.5)),
        ({"mode": "train", "step_time": "404ms"}, 2 + 150),
        ({"mode": "train", "step_time": "202ms", "prefetch": "none"}, 2 + 150),
        ({"mode": "train", "cache": 600_000}, 2 + 100),
    ],
)
def test_a_calibration_charges_reads_for_their_width_and_the_writes_beside_them(
    predict, options, read_ms
):
    run = predict(f"{CALIBRATED}row_bytes = 512", **options)
    assert run.steps["read_duration_ms"] == pytest.approx(read_ms)
    low, high = run.range_of("prefetch_duration_ms")
    assert low < run.totals.prefetch_duration_ms < high


def test_a_calibration_of_an_earlier_release_predicts_what_it_did(predict):
    run = predict(CALIBRATED, mode="train", dim=256)
    assert run.steps["read_duration_ms"] == pytest.approx(200) and not run.ranges

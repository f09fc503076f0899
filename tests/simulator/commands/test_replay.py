import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import sim
from sim.commands.replay.scratch_store import file_system
from sim.config.device import CLASSES, Device
from ssdcache import Error, InputError
from ssdcache.planner.policies import POLICIES
from ssdcache.stats.metrics import COUNTERS
from ssdcache.store.options import opens_for_direct_io
from ssdcache.store.store import Store
from tests.support.traces import drifting_steps, trace_of

FAST = {"dim": 4, "step_time": "0ms", "page_cache": True}
VARIATIONS = [
    {"prefetch": "none", "cache": 1},
    {"prefetch": "lookahead:3", "cache": 64, "l2": 5, "dtype": "fp16", "init": "lazy"},
    {"prefetch": "lookahead:1", "cache": 40, "l2": 60, "l2_write_back": "all", "warm_start": 7},
    {
        "prefetch": "lookahead:1",
        "cache": 32,
        "admit_after": 2,
        "optimizer": "rowwise_adagrad",
        "warm_start": 3,
    },
    {"prefetch": "history:9", "cache": 70, "l2": 9},
    {"prefetch": "window:4", "cache": 50, "mode": "infer", "warm_start": 1},
]


@pytest.fixture(scope="module")
def trace():
    return trace_of(drifting_steps(3, steps=40))


def fresh_rows(steps, rows):
    return trace_of(np.arange(steps * rows).reshape(steps, rows))


@pytest.mark.exhaustive(every=3)
@pytest.mark.parametrize("policy", POLICIES)
def test_replay_is_verified_and_counts_as_simulate_does(policy):
    for seed, options in enumerate(VARIATIONS):
        kind = options["prefetch"].partition(":")[0]
        if (kind, policy) in (("window", "static"), ("history", "static"), ("history", "belady")):
            continue
        trace = trace_of(drifting_steps(seed, steps=30))
        [real] = sim.replay(
            trace, policy=policy, verify=True, shards=1 + seed % 2, **FAST, **options
        ).runs
        [predicted] = sim.simulate(trace, policy=policy, dim=4, **options).runs
        for name in ("step", *COUNTERS.names, "read_bytes", "written_bytes", "cache_bytes"):
            assert real.steps[name].tolist() == predicted.steps[name].tolist(), (name, options)
        assert real.totals.closing_flush_rows == predicted.totals.closing_flush_rows
        assert (
            real.replay.verified.lookups
            == trace.step_lookups()[options.get("warm_start", 0) :].sum()
        )


def test_a_lazy_store_has_exactly_the_rows_that_were_written(trace):
    [run] = sim.replay(trace, cache=32, l2=20, init="lazy", **FAST).runs
    assert (run.steps["rows_found"] == run.steps["rows_read"] - run.steps["unwritten_reads"]).all()
    assert 0 < run.totals.rows_found < run.totals.rows_read


@pytest.mark.parametrize(("rows", "where"), [(32, "in step"), (1024, "reopened store")])
def test_verify_catches_a_store_that_loses_writes(trace, monkeypatch, rows, where):
    write = Store.write
    # Only the rehearsal, which is verified too, keeps its writes.
    monkeypatch.setattr(
        Store,
        "write",
        lambda s, keys, values: write(s, keys, values) if "rehearsal" in str(s.folder) else None,
    )
    with pytest.raises(Error, match=f"verification failed.*{where}"):
        sim.replay(trace, cache=rows, verify=True, **FAST)


@pytest.mark.exhaustive
def test_the_real_trace(cli, public_data, tmp_path):
    (tmp_path / "mine.txt").write_text("untouched")
    result = cli.json(
        "replay",
        public_data / "online-retail/online_retail_ids.csv.gz",
        *("--columns", "CustomerID,StockCode,Country", "--cache", "30%", "--verify"),
        *("--step-time", "0ms", "--warmup", 0, "--store-dir", tmp_path, "--dim", 32),
    )
    assert [result["trace"][key] for key in ("steps", "lookups", "distinct_rows")] == [
        530,
        1_490_647,
        8480,
    ]
    [run] = result["runs"]
    totals = run["totals"]
    assert (totals["unique_indices"], totals["cold_misses"], run["config"]["cache_rows"]) == (
        382_943,
        8480,
        2528,
    )
    assert run["verified"] == {"lookups": 1_490_647, "rows": 8480}
    assert totals["offload_efficiency"] is None and totals["dwpd"] is None
    assert (
        totals["flush_bytes"]
        and totals["file_read_bytes"]
        and totals["memtable_hits"]
        and not totals["wal_bytes"]
    )
    if run["store"]["direct_io"] and run["store"]["file_system"] == "ext4":
        assert totals["device_read_bytes"] > totals["read_bytes"]
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def slowed(monkeypatch, method, seconds):
    real = getattr(Store, method)
    monkeypatch.setattr(Store, method, lambda *arguments: time.sleep(seconds) or real(*arguments))


@contextmanager
def busy_machine():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinning:
        try:
            yield
        finally:
            spinning.kill()


def test_slow_writes_stall_and_are_blamed(monkeypatch, idle_machine):
    slowed(monkeypatch, "write", 0.08)
    [run] = sim.replay(
        fresh_rows(10, 10), policy="lru", cache=20, dim=4, step_time="50ms", warmup=4
    ).runs
    assert run.totals.late_steps and run.totals.limited_by == "writes"
    assert "waiting for writes" in run.verdict


def test_a_busy_machine_is_named_and_the_cache_is_not_blamed(monkeypatch):
    slowed(monkeypatch, "read", 0.08)
    with busy_machine():
        [run] = sim.replay(fresh_rows(10, 10), policy="lru", cache=20, dim=4, step_time="9ms").runs
    assert run.totals.busy_cores > 0.4 and run.totals.limited_by is None
    assert any("other programs used" in warning for warning in run.warnings)
    assert "says little about the cache" in run.verdict and "waiting for" not in run.verdict


def test_an_overrun_falls_back_on_the_timeline(monkeypatch):
    slowed(monkeypatch, "read", 0.01)
    [run] = sim.replay(fresh_rows(10, 10), policy="lru", cache=20, dim=4, step_time="1us").runs
    totals = run.totals
    assert totals.overrun_steps == 9 and totals.timeline_stall_ms > 80
    # Every step waits for a read of at least 10 ms, and at most the slowest prefetch and write.
    slowest_ms = run.steps["prefetch_duration_ms"].max() + run.steps["write_duration_ms"].max()
    assert 0.001 / (slowest_ms + 1) < totals.offload_efficiency <= 0.001 / 10
    assert "overran" not in str(run.warnings)


def test_what_the_figures_allow_for_is_said_but_is_no_warning(cli, tmp_path):
    np.save(file := tmp_path / "ids.npy", np.arange(4000) % 400)
    flags = file, "--batch-size", 100, "--cache", 32, "--step-time", "1us", "--dim", 4
    flags += "--stack", "torchrec-ssd", "--page-cache"
    [run], printed = cli.json("replay", *flags)["runs"], cli("replay", *flags)
    assert (share := run["totals"]["memtable_hit_rate"]) > 0.5
    assert f"{share:.1%} of reads served by memtables" in printed and "overran" in printed
    assert "overran" not in str(run["warnings"]) and "Memtables" not in str(run["warnings"])


@pytest.mark.parametrize(
    ("page_cache", "flag"), [(True, "--page-cache"), (False, "--write-buffer")]
)
def test_a_rate_that_no_drive_has_names_its_cure(trace, tmp_path, monkeypatch, page_cache, flag):
    monkeypatch.setitem(CLASSES, "pcie5-tlc", Device(name="slow", read_iops=1))
    [run] = sim.replay(
        trace, cache=32, store_dir=tmp_path, **FAST | {"page_cache": page_cache}
    ).runs
    [flagged] = (warning for warning in run.warnings if "above the ceiling of any" in warning)
    store = run.replay.store
    assert (flag if store.has_drive and store.settings.direct_io else "--page-cache") in flagged


def test_rates_above_the_ceiling_are_flagged_and_kept(trace, tmp_path):
    (tmp_path / "slow.toml").write_text("read_iops = 1")
    [run] = sim.replay(trace, cache=32, device=tmp_path / "slow.toml", **FAST).runs
    [flagged] = (warning for warning in run.warnings if "above the ceiling" in warning)
    assert "(1 rows/s)" in flagged and "ssdcache calibrate" in flagged
    compared = run.replay.prediction["read_duration_ms"]
    assert compared.predicted == pytest.approx(1000 * run.totals.rows_read / 39)
    assert compared.measured == pytest.approx(run.totals.read_duration_ms / 39)


def test_amplification_is_measured_only_once_the_store_is_rewritten():
    ids = np.random.default_rng(0).integers(0, 2000, 40_000)
    options = {
        "batch_size": 500,
        "policy": "lru",
        "cache": 1000,
        "device": "sata",
        "step_time": "1ms",
        "page_cache": True,
    }
    bases = [
        sim.replay(ids, store_size=size, **options)
        .runs[0]
        .totals.wear_factors["write_amplification"]["basis"]
        for size in ("0", "40MiB")
    ]
    assert bases == ["measured", "assumed"]


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="there is no /dev/shm")
def test_a_store_in_memory_is_called_out(trace):
    [run] = sim.replay(trace, dim=4, step_time="0ms", store_dir="/dev/shm").runs
    assert any("no drive behind it" in warning for warning in run.warnings)


def test_too_little_space_is_refused_before_the_run(trace, tmp_path):
    with pytest.raises(InputError, match="free"):
        sim.replay(trace, store_dir=tmp_path, store_size=f"{shutil.disk_usage(tmp_path).total}B")
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_calibration_finds_the_cost_of_a_slow_drive(cli, tmp_path, monkeypatch):
    """Time passes only in the store here: 5 us for a row, and 400 more to read it from a drive."""
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)

    def costing(method, drive_us):
        def charged(store, keys, *rest):
            clock.seconds += len(keys) * (5 + (drive_us if store.settings.direct_io else 0)) / 1e6
            return method(store, keys, *rest)

        return charged

    monkeypatch.setattr("ssdcache.clock.time", clock)
    monkeypatch.setattr(Store, "read", costing(Store.read, 400))
    monkeypatch.setattr(Store, "write", costing(Store.write, 0))
    for name, value in {"_STEP_ROWS": (16, 64, 256), "_DRIVE_ROUNDS": 2, "_PACE": "1ms"}.items():
        monkeypatch.setattr(f"sim.commands.calibrate.{name}", value)
    profile = tmp_path / "drive.toml"
    flags = "--store-dir", tmp_path, "--out", profile, "--store-size", "1MiB", "--dim", 16
    (probe := tmp_path / "probe").touch()
    if not (opens_for_direct_io(probe) and file_system(tmp_path)[1]):
        pytest.skip("the temporary folder has no drive behind it")
    found = cli.json("calibrate", *flags)["profile"]
    assert set(tmp_path.iterdir()) == {probe, profile}
    costs = 1e6 / found["read_iops"], found["host_read_us"], found["host_write_us"]
    assert costs == pytest.approx((405, 5, 5), rel=1e-3)
    options = {"dim": 16, "mode": "infer", "device": profile, "store_dir": tmp_path}
    [run] = sim.replay(fresh_rows(12, 200), **options).runs
    assert run.replay.prediction_basis == "RocksDB measured on this host"
    assert abs(run.replay.prediction["read_duration_ms"].error) < 1e-3
    prefetch = run.replay.prediction["prefetch_duration_ms"]
    assert prefetch.low < prefetch.measured < prefetch.high < 2 * prefetch.low


def test_calibration_notices_a_busy_machine(cli, tmp_path, monkeypatch):
    for name, value in {"_STEP_ROWS": (16, 64, 256), "_PACE": "3ms"}.items():
        monkeypatch.setattr(f"sim.commands.calibrate.{name}", value)
    profile = tmp_path / "drive.toml"
    flags = "--store-dir", tmp_path, "--out", profile, "--store-size", "1MiB", "--page-cache"
    with busy_machine():
        printed = cli("calibrate", *flags)
    assert "busy" in printed + cli.err
    [run] = sim.simulate(fresh_rows(12, 200), device=profile).runs
    assert any("busy machine" in warning for warning in run.warnings)


def test_fbgemm_s_memtables_serve_the_reads_that_were_predicted(tmp_path):
    ids = np.random.default_rng(0).integers(0, 20_000, 60_000)
    trace = sim.read_trace(ids, batch_size=500, table_rows=[20_000])
    options = {"cache": 3200, "step_time": "0ms", "device": "sata", "store_dir": tmp_path}
    [run] = sim.replay(trace, stack="torchrec-ssd", page_cache=True, verify=True, **options).runs
    assert run.totals.memtable_hits > run.totals.rows_read / 3
    assert abs(run.replay.prediction["memtable_hits"].error) < 0.01
    with pytest.raises(InputError, match="no store to replay"):
        sim.replay(trace, stack="torchrec-uvm", **options)

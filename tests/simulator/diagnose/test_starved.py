"""Round the loop with a real job: starve it, read its log, and follow the remedy.

Without lookahead or compute, a step does little but wait, however fast the machine is. The causes
that only a clock can tell apart are in bench/test_diagnoses.py.
"""

import logging
import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import sim
from sim.wording.diagnosis import remedies
from ssdcache import EmbeddingCache, InputError, LoggingReporter, StoreSettings
from tests.support.exhaustive import all_in_ci
from tests.support.starved import diagnosed_job
from tests.support.traces import zipf_ids

WAITING = {"policy": "fbgemm", "prefetch": "none", "dim": 16, "stored": 8000}
WAITING["store"] = StoreSettings(direct_io=False, read_threads=1)


def uniform(steps, rows, size=400):
    return np.random.default_rng(0).integers(0, rows, (steps, size))


@pytest.fixture(params=all_in_ci([False, True], otherwise=[True]))
def job(request, tmp_path):
    def run(name, batches, **options):
        options = WAITING | {"fbgemm_names": request.param} | options
        return diagnosed_job(tmp_path / name, batches, **options)

    return run


def test_conflict_misses_end_at_the_size_that_the_verdict_names(job):
    starved = job("starved", uniform(40, 3000), cache_rows=128)
    assert starved.cause == "conflict_misses" and starved.recent.conflict_unique_misses > 200
    rows = int(re.search(r"try ([\d,]+) rows", starved.verdict)[1].replace(",", ""))
    cured = job("cured", uniform(40, 3000), cache_rows=rows)
    assert cured.cause != "conflict_misses" and cured.recent.conflict_unique_misses == 0


@pytest.mark.exhaustive
def test_a_cache_that_is_not_yet_full_needs_time_and_no_more_room(job):
    starved = job("starved", uniform(30, 8000), cache_rows=16_000)
    assert starved.cause == "not_yet_full" and starved.recent.hit_rate < 0.8
    larger = job("larger", uniform(30, 8000), cache_rows=64_000)
    assert larger.recent.unique_misses == starved.recent.unique_misses
    assert job("cured", uniform(200, 8000), cache_rows=16_000).recent.hit_rate > 0.99


@pytest.mark.exhaustive
def test_a_small_cache_is_told_to_grow(job):
    starved = job("starved", uniform(60, 6000, 1000), cache_rows=2048)
    assert "larger" in starved.verdict and "cache_rows" in starved.verdict
    assert starved.cause in ("too_small", "reads", "write_backs") and starved.recent.hit_rate < 0.4
    assert job("cured", uniform(60, 6000, 1000), cache_rows=12_000).recent.hit_rate > 0.99


def test_reads_that_reach_no_drive_do_not_blame_it(job, tmp_path):
    """Every row stays in the memtable."""
    starved = job("starved", uniform(60, 6000, 1000), cache_rows=2048, stored=0)
    assert starved.recent.rows_read > 500 and starved.recent.file_read_bytes == 0
    slow = starved.findings[0]._replace(cause="reads")
    assert "No read reached the drive" in next(remedies(slow))
    with pytest.raises(InputError, match="outgrown memory"):
        sim.diagnose(tmp_path / "starved" / "train.log", out=tmp_path / "job.toml")


def test_two_caches_that_share_a_logger_stay_apart(tmp_path, saved, caplog):
    for fbgemm_names in (False, True):
        reporting = {"reporters": [LoggingReporter(fbgemm_names=fbgemm_names)], "report_every": 5}
        caplog.clear()
        with (
            caplog.at_level(logging.INFO),
            EmbeddingCache(tmp_path / "a", dim=4, cache_rows=64, **reporting) as one,
            EmbeddingCache(tmp_path / "b", dim=8, cache_rows=64, **reporting) as other,
        ):
            for _ in range(40):
                for cache, rows in ((one, 10), (other, 30)):
                    with cache.prefetch(np.arange(rows)):
                        pass
        caches = sim.diagnose(saved(caplog.messages)).caches
        found = [(c.row_bytes, c.measured.unique_indices, len(c.windows)) for c in caches]
        assert sorted(found) == [(16, 10, 8), (32, 30, 8)]


@pytest.mark.parametrize("fbgemm_names", [False, True])
def test_ranks_that_share_a_table_name_themselves(tmp_path, saved, caplog, fbgemm_names):
    windows, reporter = [], LoggingReporter(fbgemm_names=fbgemm_names)
    collector = SimpleNamespace(report=windows.append)
    with EmbeddingCache(tmp_path / "a", dim=4, cache_rows=64, reporters=[collector]) as cache:
        for _ in cache.steps([np.arange(10)] * 3):
            pass
    with caplog.at_level(logging.INFO):
        for rank in (2, 0):
            reporter.report(replace(windows[0], rank=rank))
    found = sim.diagnose(saved(caplog.messages))
    assert [cache.rank for cache in found.caches] == [0, 2] and found.measured.unique_indices == 20


def test_a_replay_s_log_has_its_figures_and_makes_a_profile(cli, saved, tmp_path):
    np.save(trace := tmp_path / "ids.npy", zipf_ids(0, 12_000, [20_000]))
    flags = "--batch-size", 200, "--cache", 512, "--step-time", "1ms", "--dim", 8
    [run] = cli.json("replay", trace, *flags, "--log", "--report-every", 10)["runs"]
    log, out = saved([cli.err]), tmp_path / "job.toml"
    found = cli.json("diagnose", log, "--trace", trace, *flags)
    for name in ("unique_indices", "unique_misses", "evictions", "stall_ms", "read_duration_ms"):
        assert found["measured"][name] == pytest.approx(run["per_step"][name]["mean"])
    for name in ("unique_indices", "unique_misses", "rows_written"):
        assert found["predicted"][name] == pytest.approx(found["measured"][name])
    # The log has the cache's size, which must give way to the flag's.
    unsized = [flag for flag in flags if flag not in ("--cache", 512)]
    assert cli.json("diagnose", log, "--trace", trace, *unsized)["predicted"] == found["predicted"]
    spelled = ["--cache-sizes" if flag == "--cache" else flag for flag in flags]
    assert cli.json("diagnose", log, "--trace", trace, *spelled)["predicted"] == found["predicted"]
    assert "Wrote" in cli("diagnose", log, "--out", out)
    tuned = cli.json("tune", trace, *flags[:2], "--hit-rate", 0.3, "--device", out)
    assert "measured in a job's log" in tuned["recommendation"]["basis"]["times"]
    # The next command runs as it is printed, for the same job.
    untimed = [flag for flag in flags if flag not in ("--step-time", "1ms")]
    printed = cli.json("diagnose", log, "--trace", trace, *untimed, "--out", out)["tune_command"]
    words = shlex.split(printed.replace("0.95", "0.001"))[1:]
    config = cli.json(*words, "--ssd-life", 0)["recommendation"]["config"]
    assert (config["dim"], config["device"]) == (8, str(out))
    computing_ms = found["recent"]["period_ms"] - found["recent"]["stall_ms"]
    assert config["step_time_ms"] == pytest.approx(computing_ms, abs=1e-3)

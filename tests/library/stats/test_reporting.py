"""Reporters, with a real Prometheus server and TensorBoard's own reader."""

import json
import logging
import pickle
import resource
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sim
from ssdcache import (
    EmbeddingCache,
    InputError,
    LoggingReporter,
    PrometheusReporter,
    TensorBoardReporter,
)
from ssdcache.runtime.sampler import Sampler
from tests.support.traces import drifting_steps, trace_of


class Collector(list):
    report = list.append


def train(folder, reporters, steps=10):
    with EmbeddingCache(folder, dim=4, cache_rows=32, reporters=reporters, report_every=4) as cache:
        taken = []
        for step in cache.steps(drifting_steps(0, steps=steps)):
            step.update(np.ones_like(step.lookup()), lr=0.1)
            taken.append(step)
    return [step.stats for step in taken]


def test_windows_are_the_averages_of_their_steps(tmp_path):
    stats = train(tmp_path, [windows := Collector()])
    assert [(window.first_step, window.steps) for window in windows] == [(0, 4), (4, 4), (8, 2)]
    for name in ("unique_misses", "stall_ms", "wal_bytes"):
        assert windows[1].averages[name] == pytest.approx(
            np.mean([step[name] for step in stats[4:8]])
        )
    assert "cold_misses" not in windows[1].averages and windows[2].flush_duration_ms > 0
    events, mean = windows[1].fbgemm_events(), windows[1].averages
    assert events["ssd_tbe.prefetch.cache_stats.num_unique_misses"] == mean["unique_misses"]
    assert (
        events["ssd_tbe.prefetch.cache_stats_by_data_size.num_unique_misses"]
        == 16 * mean["unique_misses"]
    )
    assert events["tbe.prefetch_duration_us"] == 1000 * mean["prefetch_duration_ms"]
    assert events["ssd.mem_usage.memtable"] == stats[7].memtable_bytes


def test_the_logging_reporter(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        train(tmp_path, [LoggingReporter(), LoggingReporter(fbgemm_names=True)])
    assert "steps 4-7, per step: hit_rate=" in caplog.text
    assert "steps 8-9: ssd.io_duration.read_us = " in caplog.text


def test_a_failing_or_stuck_reporter_warns_once_and_stops_nothing(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("ssdcache.stats.delivery._CLOSING_SECONDS", 0.5)
    released = threading.Event()

    class Failing:
        def report(self, window):
            raise OSError("gone")

    class Stuck:
        def report(self, window):
            released.wait()

    train(tmp_path, [Failing(), Stuck(), windows := Collector()], steps=40)
    released.set()
    assert len(windows) == 10
    assert sorted(record.message.split()[2] for record in caplog.records) == ["Failing", "Stuck"]


@pytest.mark.exhaustive
def test_prometheus_scrapes_the_runs_totals(program, tmp_path):
    label = 'a"b\\</script>'
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with closing(PrometheusReporter(0, labels={"model": label})) as reporter:
        scrape = {
            "job_name": "run",
            "scrape_interval": "200ms",
            "static_configs": [{"targets": [f"127.0.0.1:{reporter.port}"]}],
        }
        (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
        flags = (
            f"--config.file={tmp_path}/config.yml",
            f"--storage.tsdb.path={tmp_path}/data",
            f"--web.listen-address={address}",
        )
        server = subprocess.Popen([program("prometheus"), *flags], stderr=subprocess.DEVNULL)
        try:
            [run] = sim.replay(
                trace_of(drifting_steps(0)),
                cache=32,
                step_time="0ms",
                reporters=[reporter],
                report_every=7,
            ).runs
            found = scraped(address, run.totals.steps)
        finally:
            server.kill()
            server.wait()
    assert found["ssdcache_unique_misses_total"] == (label, run.totals.unique_misses)
    assert found["ssdcache_written_bytes_total"][1] == run.totals.written_bytes
    assert found["ssdcache_stall_seconds_total"][1] == pytest.approx(run.totals.stall_ms / 1000)
    assert found["ssdcache_resident_rows"][1] == 32


def scraped(address, steps):
    url = f"http://{address}/api/v1/query?" + urllib.parse.urlencode(
        {"query": '{__name__=~"ssdcache_.*"}'}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        with suppress(OSError), direct.open(url, timeout=5) as answer:
            series = json.load(answer)["data"]["result"]
            found = {
                s["metric"]["__name__"]: (s["metric"]["model"], float(s["value"][1]))
                for s in series
            }
            if found.get("ssdcache_steps_total", ("", 0))[1] == steps:
                return found
        time.sleep(0.2)
    pytest.fail("Prometheus never scraped the finished run")


def test_tensorboard_reads_the_events(cli, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(1100) % 300)
    flags = "--batch-size", 100, "--step-time", "0ms", "--cache", 64, "--report-every", 5
    [run] = cli.json("replay", tmp_path / "ids.npy", *flags, "--tensorboard", tmp_path / "events")[
        "runs"
    ]
    scalars = EventAccumulator(str(tmp_path / "events")).Reload().Scalars("ssdcache/unique_misses")
    assert [scalar.step for scalar in scalars] == [5, 10]
    assert sum(5 * scalar.value for scalar in scalars) == pytest.approx(
        run["totals"]["unique_misses"]
    )


def test_a_missing_extra_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "pip install '.[prometheus]'" in cli.refused("demo", "--prometheus", 0)


def test_caches_share_a_prometheus_registry(tmp_path):
    registry = CollectorRegistry()
    labels = [{"table": "a"}, {"table": "b"}, {"shard": "c"}]
    for at, own in enumerate(labels):
        train(tmp_path / str(at), [PrometheusReporter(registry=registry, labels=own)], 3 + at)
    assert [registry.get_sample_value("ssdcache_steps_total", own) for own in labels] == [3, 4, 5]
    assert generate_latest(registry).count(b"# TYPE ssdcache_steps_total") == 1
    with pytest.raises(InputError, match="labels"):
        PrometheusReporter(registry=registry, labels=labels[0])


def test_statistics_can_be_pickled(tmp_path):
    stats = train(tmp_path, [])[-1]
    copy = pickle.loads(pickle.dumps(stats))
    assert dict(copy) == dict(stats) and copy.rows_written == stats.rows_written > 0


def test_steps_that_only_hit_share_samples_and_no_count_is_lost(tmp_path, monkeypatch):
    samples, real = [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda self: samples.append(1) or real(self))
    monkeypatch.setattr("ssdcache.runtime.sampler._IDLE_INTERVAL_MS", 10**9)
    with EmbeddingCache(tmp_path, dim=4, cache_rows=1, policy="lru") as cache:
        taken = []
        for step in cache.steps([[key] for key in (1, 2, 2, 2, 2, 2, 1, 1)], lookahead=0):
            step.update(np.ones_like(step.lookup()), lr=0.1)
            taken.append(step)
    assert len(samples) == 3
    assert [step.stats.memtable_hits for step in taken] == [0, 0, 0, 0, 0, 0, 1, 0]
    assert all(step.stats.rss_bytes > 0 for step in taken)


def test_training_goes_on_while_the_process_has_no_file_to_spare_for_a_sample(tmp_path):
    def train_on(cache, keys):
        for step in cache.steps([[key] for key in keys], lookahead=0):
            step.update(np.ones_like(step.lookup()), lr=1.0)
        return step.stats

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with EmbeddingCache(tmp_path, dim=4, cache_rows=1, policy="lru") as cache:
        before = cache.export_rows([1, 2])
        train_on(cache, [1, 2, 1, 2])
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            stats = train_on(cache, [1, 2])
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert stats.rss_bytes > 0
        np.testing.assert_allclose(cache.export_rows([1, 2]), before - 3, rtol=1e-6)


@pytest.mark.parametrize("name", ["", "__name__", "a\n", "a.b", "a b", "1a", "é", "--a", 1])
def test_a_label_that_prometheus_would_not_get_by_its_name_is_refused(name):
    with pytest.raises(InputError, match="cannot name a label"):
        PrometheusReporter(registry=CollectorRegistry(), labels={name: 1})


def test_a_label_may_hold_any_text():
    registry = CollectorRegistry()
    PrometheusReporter(registry=registry, labels={"_path": "a\n\udcff"})
    [family] = text_string_to_metric_families(generate_latest(registry).decode())
    assert family.samples[0].labels == {"_path": "a\n\\udcff"}


def test_a_window_names_its_rank(tmp_path):
    registry, windows = CollectorRegistry(), Collector()
    train(tmp_path / "rows", [windows])
    window = replace(windows[0], rank=3)
    PrometheusReporter(registry=registry).report(window)
    assert registry.get_sample_value("ssdcache_steps_total", {"rank": "3"}) == window.steps
    with closing(TensorBoardReporter(tmp_path / "events")) as board:
        board.report(window)
    tags = EventAccumulator(str(tmp_path / "events")).Reload().Tags()["scalars"]
    assert "ssdcache/rows_read/rank-3" in tags and windows[0].rank is None

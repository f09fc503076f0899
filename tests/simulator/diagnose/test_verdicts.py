"""What `diagnose` makes of FBGEMM's figures."""

import json
import tomllib
from dataclasses import replace

import pytest

import sim
from ssdcache import InputError
from tests.support.fbgemm_log import COUNTERS, Ssd, Uvm, counts, logged
from tests.support.traces import zipf_ids

HEALTHY, STARVED = counts(), counts(40_000, 10_000, 6000)
BUILT = (
    "Using cache for SSD with admission algorithm CacheAlgorithm.LRU, {} sets, stored on DEVICE "
    "with 4 shards, SSD storage directory: /ssd"
)


def warming(step):
    return counts(40_000, 10_000, int(9000 / (step + 1) ** 0.3))


def timed(lines, step_ms):
    def stamp(line):
        step = int(line.partition("#")[2].partition("]")[0] or 0)
        seconds = (86_399 + step * step_ms / 1e3) % 86_400  # it runs past midnight
        hours, minutes = divmod(int(seconds // 60), 60)
        return f"[rank0]:{hours:02}:{minutes:02}:{seconds % 60:06.3f} {line}"

    return list(map(stamp, lines))


@pytest.mark.parametrize(
    ("cache", "counters", "cause", "remedy"),
    [
        (lambda: Ssd(get_us=400), HEALTHY, "nothing", ""),
        (Ssd, HEALTHY, "nothing", ""),
        (lambda: Ssd(get_us=5000), counts(misses=600), "too_small", "cache_sets"),
        (Ssd, STARVED, "too_small", "cache_sets"),
        (Ssd, counts(4 * 10**6, 10**6, 90_000), "reads", "probably"),
        (Uvm, counts(4 * 10**5, 10**5, 9000), "nothing", ""),
        (lambda: Ssd(prefetch_us=15_000), counts(40_000, 10_000, 4), "prefetch", "pipeline"),
        (lambda: Uvm(prefetch_ms=30.0, wait_ms=12.0), counts(40_000, 10_000, 50), "prefetch", ""),
        (lambda: Ssd(get_us=60_000), STARVED, "too_small", "cache_sets"),
        (lambda: Ssd(get_us=60_000), warming, "not_yet_full", "warm up"),
        (
            lambda: Ssd(get_us=60_000),
            counts(40_000, 10_000, 6000, 2000),
            "conflict_misses",
            "40,000",
        ),
        (lambda: Ssd(get_us=60_000), counts(40_000, 10_000, 600), "reads", "ssd_rocksdb_shards"),
        (lambda: Ssd(get_us=900_000), STARVED, "reads", "ssd_rocksdb_shards"),
        (lambda: Ssd(get_us=60_000, write_wait_us=45_000), STARVED, "write_backs", "write_buffer"),
        (lambda: Ssd(get_us=100, prefetch_us=9000), HEALTHY, "prefetch", "prefetch_pipeline=True"),
        (lambda: Uvm(prefetch_ms=9.0, wait_ms=0.01), STARVED, "nothing", ""),
        (lambda: Uvm(prefetch_ms=30.0, wait_ms=12.0), STARVED, "too_small", "load factor"),
    ],
)
def test_the_verdict_names_the_cause_and_its_remedy(diagnosed, cache, counters, cause, remedy):
    found = diagnosed(logged((cache(), counters)))
    assert found.cause == cause and remedy in found.verdict
    assert bool(found.remedies) == (cause != "nothing")


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ("read_duration_ms=2 write_duration_ms=4", "too_small"),
        ("read_duration_ms=20 write_duration_ms=30", "write_backs"),
        ("read_duration_ms=30 write_duration_ms=20 write_stall_ms=9", "write_backs"),
        ("read_duration_ms=90 write_duration_ms=20 write_stall_ms=0", "reads"),
    ],
)
def test_this_library_s_writes_are_blamed_only_if_they_are_slow(diagnosed, times, cause):
    figures = f"unique_indices=2000 unique_misses=1000 evictions=1000 stall_ms=5 {times}"
    found = diagnosed([f"steps 0-99, per step: {figures}"])
    assert found.cause == cause and ("l2_rows" in found.verdict) == (cause == "reads")
    assert "read_threads" not in found.verdict


def test_a_fetch_that_the_step_hides_is_no_wait(diagnosed):
    lines = logged((Ssd(get_us=60_000), STARVED))
    assert "assumed" in diagnosed(lines).verdict
    assert diagnosed(lines, step_time="500ms").cause == "nothing"
    slow, fast = diagnosed(timed(lines, 500)), diagnosed(timed(lines, 70))
    assert (slow.cause, fast.cause) == ("nothing", "too_small")
    assert slow.measured.period_ms == pytest.approx(500) and "assumed" not in slow.verdict
    assert "probably" in fast.verdict and "probably" not in diagnosed(timed(lines, 62)).verdict
    shorter_than_its_reads = diagnosed(timed(lines, 45))
    assert shorter_than_its_reads.measured.period_ms is None
    assert diagnosed(timed(logged((Uvm(), STARVED)), 500)).cause == "nothing"


def test_the_constructor_s_line_says_whether_the_cache_is_full(diagnosed):
    for sets, counters, cause in ((10**6, STARVED, "not_yet_full"), (1000, warming, "too_small")):
        found = diagnosed([BUILT.format(sets), "tbe_unique_id: 0", *logged((Ssd(), counters))])
        assert (found.cause, found.caches[0].cache_rows) == (cause, 32 * sets)


def test_what_misleads_is_null_and_the_report_says_what_would_log_it(cli, saved):
    log = saved(logged((Ssd(io_us=30), counts(40_000, 10_000, 6000, 9))))
    found = cli.json("diagnose", log)
    measured = found["measured"]
    assert measured["conflict_misses"] == 9
    lacking = {name for name, value in measured.items() if value is None}
    assert {"conflict_unique_misses", "read_duration_ms", "write_duration_ms"} < lacking
    assert found["not_logged"].keys() == lacking and "predicted" not in found
    report = cli("diagnose", log)
    for words in ("l2_cache_size", "prefetch_pipeline", "impossible 200,000,000 rows/s", "10.0%"):
        assert words in report


def test_microseconds_are_known_by_the_event_s_name(diagnosed):
    lines = logged((Ssd(get_us=9000, write_wait_us=2000, l2_lookups=50, l2_misses=10), STARVED))
    older = [line.replace(" us with False", " ms").removesuffix(" with False") for line in lines]
    for measured in (diagnosed(lines).measured, diagnosed(older).measured):
        assert (measured.read_duration_ms, measured.write_wait_ms) == (7, 2)
        assert (measured.rows_read, measured.l2_hit_rate) == (10, pytest.approx(0.8))


def test_an_impossible_rate_is_flagged_and_kept_but_makes_no_profile(cli, saved, tmp_path):
    log = saved(logged((Ssd(get_us=60), STARVED)))
    found = cli.json("diagnose", log)
    assert found["measured"]["read_duration_ms"] == pytest.approx(0.06)
    assert "impossible: 100,000,000 rows/s" in found["warnings"][0]
    assert "times no reads" in cli.refused("diagnose", log, "--out", tmp_path / "job.toml")
    assert not (tmp_path / "job.toml").exists()


def test_a_log_without_counts_says_how_to_get_them(cli, saved):
    lines = [line for line in logged((Uvm(), STARVED)) if "cache_stats" not in line]
    found = cli.json("diagnose", saved(lines))
    assert set(found["measured"].values()) == {None}
    assert "gather_uvm_cache_stats=True" in cli("diagnose", saved(lines))
    filtered = [line for line in logged((Uvm(), STARVED)) if "unique" in line]
    assert "give all of its lines" in cli.json("diagnose", saved(filtered))["verdict"]


@pytest.mark.parametrize("prefix", ["[pod/job-{}/main] ", "worker-{}  | ", "[GPU {}] "])
def test_containers_whose_lines_alternate_stay_apart(diagnosed, prefix):
    ranks = [logged((Ssd(number=1024 * at), counts(misses=100 + 300 * at))) for at in range(2)]
    lines = [
        prefix.format(at) + line
        for pair in zip(*ranks, strict=True)
        for at, line in enumerate(pair)
    ]
    assert [(c.rank, c.measured.unique_misses) for c in diagnosed(lines).caches] == [
        (0, 100),
        (1, 400),
    ]


def test_flags_that_change_nothing_are_warned_of_and_no_log_is_overwritten(cli, saved):
    log = saved(logged((Ssd(get_us=60_000), STARVED)))
    assert "no use for --cache, --drives" in cli("diagnose", log, "--cache", 64, "--drives", 2)
    for flag in ("--out", "--html"):
        assert "one of the inputs" in cli.refused("diagnose", log, flag, log)


@pytest.fixture(scope="module")
def trace():
    return sim.read_trace(zipf_ids(0, 24_000, [20_000, 20_000]), batch_size=200)


def log_of(trace, make_cache, steps=None, **flags):
    """FBGEMM's log of a job that does just what is simulated."""
    [run] = sim.simulate(trace, warmup=0, **flags).runs
    counters = run.to_frame()[COUNTERS].to_numpy().tolist()
    cache = make_cache(run.to_frame()[60:].mean())
    return logged((cache, counters.__getitem__), steps=steps or len(counters))


@pytest.mark.parametrize(("stack", "cache"), [("torchrec-ssd", Ssd), ("torchrec-uvm", Uvm)])
def test_the_job_s_own_trace_and_flags_agree_and_others_do_not(diagnosed, trace, stack, cache):
    lines = log_of(trace, lambda _: cache(), stack=stack, cache=1024)
    found = diagnosed(lines, trace=trace, cache=1024)
    document = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert document["predicted"].keys() == document["measured"].keys()
    assert document["comparison"]["config"]["stack"] == stack and "agrees" in found.verdict
    for name in ("unique_indices", "unique_misses", "hit_rate"):
        assert found.predicted[name] == pytest.approx(found.measured[name], rel=0.01)

    other = sim.read_trace(zipf_ids(1, 24_000, [20_000, 20_000]), batch_size=300)
    for wrong, hint in (({"cache": 8192}, "--cache"), ({"trace": other}, "--batch-size")):
        verdict = diagnosed(lines, **{"trace": trace, "cache": 1024} | wrong).verdict
        assert "not this job's" in verdict and hint in verdict


def test_a_job_with_tables_on_both_the_ssd_and_uvm_agrees(diagnosed, trace):
    ids, flags = zipf_ids(0, 24_000, [20_000, 20_000]), {"cache": 1024}
    alone = [sim.read_trace(ids[:, [at]], batch_size=200) for at in range(2)]
    on_ssd = log_of(alone[0], lambda _: Ssd(), stack="torchrec-ssd", **flags)

    def in_uvm(*names):
        return log_of(alone[1], lambda _: Uvm(tables=names), stack="torchrec-uvm", **flags)

    named = in_uvm(trace.tables[1].name)
    for lines, stack in (
        (on_ssd + named, {}),
        (on_ssd + named, {"stack": "torchrec-uvm"}),
        (named, {}),
    ):
        found = diagnosed(lines, trace=trace, **flags, **stack)
        assert "agrees" in found.verdict and found.predicted.requested_indices == 200
        assert found.prediction.caches[0].stack == found.prediction.run.config.stack
    assert "not this job's" in diagnosed(on_ssd + named, trace=trace, cache=64).verdict
    unknown = diagnosed(on_ssd + in_uvm("a", "b"), trace=trace, **flags)
    assert "simulation" not in unknown.verdict and "cannot be compared" in str(unknown.warnings)


def test_a_layout_that_is_spelled_out_is_the_one_compared(diagnosed, trace):
    lines = log_of(trace, lambda _: Ssd(), stack="torchrec-ssd", cache=1024)
    layout = {"table_ranks": "0,0", "table_tiers": "ssd,ssd", "l2_sizes": "0"}
    assert not diagnosed(lines, trace=trace, cache_sizes="1024", **layout).prediction.differing
    for wrong in ({"cache_sizes": "8192"}, {"cache_sizes": "1024", "table_tiers": "ssd,hbm"}):
        assert diagnosed(lines, trace=trace, **wrong).prediction.differing


def test_a_sweep_is_refused(diagnosed, trace):
    with pytest.raises(InputError, match="several setups"):
        diagnosed(logged((Ssd(), HEALTHY)), trace=trace, cache="auto")


def test_a_short_recording_is_compared_with_the_steps_that_it_has(diagnosed, trace):
    lines = log_of(trace, lambda _: Ssd(), stack="torchrec-ssd", cache=8192)
    ids = zipf_ids(0, 24_000, [20_000, 20_000])[:6200]
    found = diagnosed(lines, trace=ids, batch_size=200, cache=8192)
    assert found.prediction.steps == 31 and not found.prediction.differing
    assert found.predicted.unique_misses > 1.2 * found.measured.unique_misses

    late = lines[next(at for at, line in enumerate(lines) if "#90]" in line) :]
    found = diagnosed(late, trace=ids, batch_size=200, cache=8192)
    assert not found.prediction.differing and "cannot be compared" in str(found.warnings)


def test_rank_0_s_log_is_compared_with_rank_0(diagnosed, trace):
    flags = {"stack": "torchrec-ssd", "cache": 1024, "ranks": 2}
    [run] = sim.simulate(trace, warmup=0, **flags).runs
    first = [round(getattr(run.ranks[0], name) / 120) for name in COUNTERS[:3]]
    found = diagnosed(logged((Ssd(), [*first, 0, 0]), steps=121), trace=trace, **flags)
    assert found.predicted.unique_misses == pytest.approx(first[2], rel=0.02)
    assert not found.prediction.differing


@pytest.mark.parametrize("flags", [{}, {"shards": 4}, {"shards": 4, "drives": 2}], ids=str)
def test_a_profile_gives_back_the_times_of_the_log(cli, diagnosed, trace, tmp_path, flags):
    setup, out = flags | {"stack": "torchrec-ssd", "cache": 1024}, tmp_path / "job.toml"
    setup["prefetch"] = "none"

    def cache(mean):
        return Ssd(get_us=70 * mean.unique_misses, prefetch_us=70 * mean.unique_misses + 3000)

    logged_figures = diagnosed(log_of(trace, cache, **setup), out=out, **flags).recent
    profile = tomllib.loads(out.read_text())
    assert profile["measured"] == "read_iops, host_row_us" and profile["dwpd"] == 1
    [run] = sim.simulate(trace, device=out, warmup=60, **setup).runs
    assert "measured in a job's log" in run.basis.times
    for name in ("read_duration_ms", "prefetch_duration_ms"):
        assert run.per_step[name]["mean"] == pytest.approx(logged_figures[name], rel=0.03)
    [lazy] = sim.simulate(trace, device=out, warmup=60, init="lazy", **setup).runs
    assert lazy.totals.read_duration_ms == run.totals.read_duration_ms
    [fewer] = sim.simulate(trace, device=out, warmup=60, **setup | {"io_uring": False}).runs
    assert fewer.totals.read_duration_ms > 2 * run.totals.read_duration_ms


def test_ranks_that_share_a_drive_each_had_a_part_of_it(diagnosed, tmp_path):
    lines = logged((Ssd(get_us=60_000), STARVED))
    alone, shared = (diagnosed(lines, out=tmp_path / "p", ranks=n).device for n in (1, 16))
    assert (alone.read_iops, shared.read_iops) == (100_000, 800_000)
    early = diagnosed(logged((Ssd(get_us=60_000), warming)), out=tmp_path / "p")
    assert "profile may be too fast" in early.warnings[0]
    others = [f"tbe_unique_id: {1024 * rank}" for rank in range(4)]
    assert diagnosed(others + lines, out=tmp_path / "p").device.read_iops == 400_000
    assert alone.read_us_at(5) == pytest.approx(10) == shared.read_us_at(5)


def test_a_drive_is_credited_only_with_the_reads_of_its_host(diagnosed, trace, tmp_path):
    lines, out = logged((Ssd(get_us=60_000), STARVED)), tmp_path / "p"
    recorded = replace(trace, world_size=16, ranks_per_host=2)
    found = diagnosed(lines, out=out, trace=recorded, cache=64, sharding="row", ranks=16)
    assert 100_000 < found.device.read_iops <= 200_000 and "2 ranks" in found.device.note
    two_tables = diagnosed(lines, out=out, trace=trace, cache=64, sharding="table", ranks=8)
    assert two_tables.device.read_iops <= 200_000 and "1 shard (--shards)" in two_tables.device.note
    with pytest.raises(InputError, match="no drive reads 16,000,000"):
        diagnosed(logged((Ssd(get_us=3000), STARVED)), out=out, ranks=8)


def test_a_profile_gives_back_the_wait_for_writes(diagnosed, trace, tmp_path):
    setup = {"stack": "torchrec-ssd", "cache": 1024, "prefetch": "none", "step_time": "50ms"}
    slow = Ssd(get_us=55_000, write_wait_us=45_000, prefetch_us=56_000)
    diagnosed(timed(log_of(trace, lambda _: slow, **setup), 106), out=tmp_path / "p")
    [run] = sim.simulate(trace, device=tmp_path / "p", warmup=60, **setup).runs
    assert run.per_step["stall_ms"]["mean"] == pytest.approx(56, rel=0.05)


def test_a_profile_keeps_the_costs_that_the_log_does_not_time(diagnosed, tmp_path):
    base, out = tmp_path / "base.toml", tmp_path / "p"
    base.write_text('host_step_us = 300\nhost_write_us = 9\nhost_write_bandwidth = "100MB/s"')
    lines = logged((Ssd(get_us=60_000, write_wait_us=20), STARVED))
    kept = diagnosed(lines, device=base, out=out).device
    assert (kept.host_step_us, kept.host_write_us, kept.host_write_bandwidth) == (300, 9, 10**8)
    with pytest.raises(InputError, match="times no reads"):
        diagnosed(
            logged((Uvm(prefetch_ms=30.0, wait_ms=12.0), counts(40_000, 10_000, 50))), out=out
        )


def test_a_profile_of_uvm_has_the_link_and_no_measured_drive(diagnosed, trace, tmp_path):
    setup, out = {"stack": "torchrec-uvm", "cache": 2048}, tmp_path / "job.toml"
    lines = log_of(trace, lambda _: Uvm(prefetch_ms=0.5), **setup)
    diagnosed([*lines], out=out)
    uvm, ssd = sim.simulate(
        trace, device=out, warmup=60, cache=2048, stack="torchrec-uvm,torchrec-ssd"
    ).runs
    assert uvm.per_step["prefetch_duration_ms"]["mean"] == pytest.approx(0.5, rel=0.03)
    assert "measured" in uvm.basis.times and "rating" in ssd.basis.times

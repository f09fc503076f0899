"""Time and memory as traces and stores grow."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sim
from bench.measuring import (
    CRITEO_ROWS,
    command,
    figure,
    in_a_new_process,
    interleaved,
    peak_anonymous_bytes,
    timed,
)
from ssdcache.planner.policies import POLICIES

pytestmark = pytest.mark.long
MIB = 2**20


def repeated(source, target, times):
    """The same rows for more steps. Without its step column, `--batch-size` cuts it."""
    table = pq.read_table(source).drop_columns("step")
    with pq.ParquetWriter(target, table.schema, use_dictionary=False) as writer:
        for _ in range(times):
            writer.write_table(table, row_group_size=40_000)
    return target


def test_ten_times_the_steps(benchmark, report, big_parquet, tmp_path):
    files = {
        times: repeated(big_parquet, tmp_path / f"{times}.parquet", times) for times in (1, 10)
    }
    options = {"batch_size": 8192, "policy": "lru", "cache": "10%", "prefetch": "none"}
    runs = {
        str(times): timed(lambda path=path: sim.simulate(path, **options))
        for times, path in files.items()
    }
    runs["1"]()
    seconds = interleaved(benchmark, 3, **runs)
    report("The time of ten times the steps", f"{seconds['10'] / seconds['1']:.1f} times")
    flags = "--batch-size", 8192, "--policy", "lru", "--cache", "10%"
    short, long = (peak_anonymous_bytes("simulate", path, *flags) / MIB for path in files.values())
    report("The memory of ten times the steps", f"{long:.0f} MiB, from {short:.0f} MiB")


def test_memory_for_each_row(benchmark, report, big_parquet, big_trace, tmp_path):
    """The fixed base is the same command on the same number of lookups over a few rows."""
    few = tmp_path / "few.parquet"
    table = pq.read_table(big_parquet)
    columns = {name: table[name].to_numpy() % 100 for name in table.column_names}
    pq.write_table(pa.table(columns), few, use_dictionary=False, row_group_size=40_000)

    def per_row(verb, big, small, *flags):
        command(verb, small, *flags)
        grown = peak_anonymous_bytes(verb, big, *flags) - peak_anonymous_bytes(verb, small, *flags)
        return grown / big_trace.distinct_rows

    preparing = per_row("convert", big_parquet, few, "--out", tmp_path / "out.npz")
    report("Memory for each distinct row, while preparing", f"{preparing:.0f} B")
    report(
        "Memory, to prepare it",
        f"{preparing:.0f} B a row",
        f"{preparing * CRITEO_ROWS / 1e9:.0f} GB",
    )
    prepared = tmp_path / "big.npz", tmp_path / "few.npz"
    sim.convert(big_trace, prepared[0])
    sim.convert(few, prepared[1])
    contestants = {
        f"{policy} at {size}": lambda p=policy, s=size: per_row(
            "simulate", *prepared, "--policy", p, "--cache", s
        )
        for policy in POLICIES
        for size in ("10%", "100%")
    }
    most = max(interleaved(benchmark, 1, **contestants).values())
    report("The same while simulating, for the worst policy and size", f"{most:.0f} B")


def test_a_billion_lookups(benchmark, report, tmp_path):
    seconds, rows = {}, {}
    for steps in (470, 4700):
        path = tmp_path / f"{steps}.parquet"
        sim.generate(path, steps=steps, batch_size=8192)
        flags = path, "--policy", "lru", "--cache", "10%"
        result = {}
        seconds[steps] = timed(
            lambda f=flags, r=result: r.update(json.loads(command("simulate", *f, "--json").stdout))
        )()
        assert result["trace"]["lookups"] == steps * 8192 * 26
        rows[steps] = result["trace"]["distinct_rows"]
    report(
        "The time of a billion lookups", f"{seconds[4700] / seconds[470]:.1f} times that of 100M"
    )
    peak = (
        interleaved(benchmark, 1, peak=lambda: peak_anonymous_bytes("simulate", *flags))["peak"]
        / rows[4700]
    )
    report("Their whole memory, for each distinct row", f"{peak:.0f} B")
    path.unlink()


def long_replay(folder):
    """Uniform keys rewrite the whole store every 250 steps or so."""
    ids = np.random.default_rng(0).integers(0, 500_000, 3000 * 2048)
    [run] = sim.replay(ids, batch_size=2048, cache="4%", step_time="0ms", store_dir=folder).runs
    assert run.totals.store_rewritten
    return np.array(run.steps)


def test_a_store_of_many_caches(benchmark, report, tmp_path):
    steps = benchmark.pedantic(in_a_new_process, [long_replay, tmp_path], rounds=1)
    _, middle, last = np.array_split(steps, 3)

    def amplification(steps):
        return (steps["flush_bytes"] + steps["compaction_written_bytes"]).sum() / steps[
            "written_bytes"
        ].sum()

    for what, measure, unit in (
        ("write amplification", amplification, ""),
        ("mean prefetch", lambda steps: steps["prefetch_duration_ms"].mean(), "ms"),
        ("peak memory", lambda steps: steps["rss_bytes"].max() / MIB, "MiB"),
    ):
        late, early = measure(last), measure(middle)
        report(f"A long replay's {what}", f"{figure(late, unit)}, from {figure(early, unit)}")


def test_many_small_steps(benchmark, report, tmp_path):
    """What is kept for each step shows only when the steps are many and tiny."""

    def peak(steps):
        np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 1000, steps))
        flags = "--batch-size", 1, "--policy", "lru", "--json"
        return peak_anonymous_bytes("simulate", tmp_path / "ids.npy", *flags) / MIB

    peak(1000)
    found = interleaved(benchmark, 1, long=lambda: peak(1_500_000), short=lambda: peak(150_000))
    what = "The memory of 1.5M steps of one lookup, from that of 150,000"
    report(what, f"{found['long']:.0f} MiB, from {found['short']:.0f} MiB")

"""The ceiling is a bound: on exhaustive search, and on every scheme under any options."""

import random

import numpy as np
import pytest

import sim
from sim.config.stacks import STACKS, find_stack
from sim.counting.fewest import fewest_misses
from ssdcache.planner.prefetchers import PREFETCHERS
from tests.reference.schedules import least_stall
from tests.support.exhaustive import all_in_ci
from tests.support.traces import drifting_steps, keys_by_step, run_of, trace_of, zipf_ids

FREE_LINK = 'link_bandwidth = "1000PB/s"\n'


@pytest.fixture
def drive(tmp_path):
    def profile(text):
        (tmp_path / "drive.toml").write_text(text)
        return tmp_path / "drive.toml"

    return profile


def floor_of(steps, **options):
    """The stall that the ceiling stands for."""
    run = run_of(steps, policy="lru", details=True, **options)
    return run.totals.steps * run.config.step_time_ms * (1 / run.totals.efficiency_ceiling - 1)


@pytest.mark.parametrize("capacity", [40, 70, 1000])
def test_the_fewest_misses_are_beladys(capacity):
    trace = trace_of(drifting_steps(capacity))
    belady = run_of(trace, policy="belady", cache=capacity).steps["unique_misses"]
    assert fewest_misses(trace, capacity, 0).tolist() == belady.tolist()


@pytest.mark.parametrize(("cache", "floor", "optimum"), [(2, 7, 7), (3, 2, 3)])
def test_a_case_that_can_be_worked_by_hand(drive, cache, floor, optimum):
    steps, device = [[1, 2], [1, 3], [2, 4], [1, 4], [3, 4]], drive(FREE_LINK + "read_iops = 1000")
    found = floor_of(steps, cache=cache, step_time="1ms", mode="infer", device=device)
    assert (found, least_stall(steps, cache, step=1, read=1)) == (pytest.approx(floor), optimum)


@pytest.mark.parametrize("write", [0, 1, 2])
def test_exhaustive_search_never_beats_it_and_often_meets_it(drive, write):
    profile = f"{FREE_LINK}read_iops = 1000\nwrite_bandwidth = '{512 // max(write, 1)}kB/s'"
    choose, stalling, met = random.Random(write), 0, 0
    for _ in range(all_in_ci(400, otherwise=60)):
        steps = [choose.sample(range(5), choose.randint(1, 3)) for _ in range(choose.randint(4, 7))]
        cache = choose.randint(max(map(len, steps)), 4)
        step, warmup, lazy = choose.randint(1, 3), choose.randint(0, 2), choose.random() < 0.25
        optimum = least_stall(
            steps, cache, step=step, read=1, write=write, warmup=warmup, lazy=lazy
        )
        floor = floor_of(
            steps,
            cache=cache,
            step_time=f"{step}ms",
            warmup=warmup,
            init="lazy" if lazy else "preload",
            mode="train" if write else "infer",
            device=drive(profile),
        )
        assert floor <= optimum + 1e-6, (steps, cache, step, warmup, lazy)
        stalling += optimum > 0
        met += optimum > 0 and floor > optimum - 1e-6
    assert met > 0.4 * stalling


class Clairvoyant:
    """It fetches the coming steps' rows as early as it can, which no built-in prefetcher does."""

    def __init__(self, trace, steps, depth):
        self.name, self.depth, self.ahead = f"clairvoyant-{steps}-{depth}", depth, steps
        self.coming = keys_by_step(trace)

    def predict(self, keys):
        self.coming = self.coming[1:]
        return np.array([key for step in self.coming[: self.ahead] for key in step], np.int64)


def random_job(seed, tmp_path, drive):
    """Three tables with bursts, and a drive on which any one resource may bind."""
    choose, ids = random.Random(seed), zipf_ids(seed, 900, [400, 150, 40])
    pick = choose.choice
    step = np.repeat(np.arange(900), np.random.default_rng(seed).choice([1, 4, 12, 40], 900))[:900]
    stack, mode = list(STACKS)[seed % len(STACKS)], pick(["train", "train", "infer"])
    (tmp_path / "tables.toml").write_text(
        "".join(f"[{name}]\nheight = 400\ndim = {pick([16, 16, 64])}\n" for name in "abc")
    )
    columns = {"step": step, **dict(zip("abc", ids.T, strict=True))}
    trace = sim.read_trace(columns, columns="a,b,c", tables=tmp_path / "tables.toml")
    limits = [
        "read_iops = 20_000",
        "read_latency_us = 400\nqueue_depth = 8",
        "read_bandwidth = '40MB/s'\nblock_size = '4KiB'",
        "write_bandwidth = '2MB/s'\nwrite_amplification = 2",
        "link_bandwidth = '2MB/s'",
        "host_read_us = 40\nhost_write_us = 30",
        "host_step_us = 300\nhost_row_us = 20",
    ]
    busy = f"busy_read_factor = {pick([0.8, 1, 1.5])}\n{pick(['', 'row_bytes = 64'])}"
    options = {
        "stack": stack,
        "mode": mode,
        "device": drive("\n".join([*choose.sample(limits, pick([1, 1, 2, 4])), busy])),
        "step_time": pick(["0.02ms", "0.3ms", "1ms"]),
        "cache": pick([40, 130, 300, 1000]),
        "warmup": pick([0, 1, 1, 7]),
        "warm_start": pick([0, 0, 0, 1, 10]),
        "admit_after": pick([1, 1, 1, 2]),
        "ranks": pick([1, 1, 2, 3]),
        "ranks_per_host": pick([1, 2, 8]),
        "sharding": pick(["table", "row", "column"]),
        "optimizer": pick(["rowwise_adagrad", "adam"]),
        "place": pick([(), (), "hbm:0-40KiB:inf"]),
    }
    if find_stack(stack).has_drive:
        options |= {"l2": pick([0, 0, 60, 400]), "init": pick(["preload", "lazy"])}
        options |= {"drives": pick([1, 3]), "shards": pick([1, 2])}
    if stack == "ssdcache":
        options |= {"frozen": pick([None, "b"]), "l2_write_back": pick(["dirty", "all"])}
        options["place"] = pick([options["place"], "dram:0-40KiB:inf"])
    return trace, options


@pytest.mark.parametrize("seed", range(all_in_ci(30, otherwise=9)))
def test_no_scheme_exceeds_it(seed, tmp_path, drive):
    trace, options = random_job(seed, tmp_path, drive)
    prefetchers = [f"{kind.name}:4" if kind.amount else kind.name for kind in PREFETCHERS.values()]
    prefetchers += [
        "lookahead:1",
        "lookahead:12",
        *(Clairvoyant(trace, *each) for each in [(1, 0), (9, 0), (3, 1)]),
    ]
    policies = all_in_ci("all", otherwise="fbgemm,lru,static")
    result = sim.simulate(trace, policy=policies, prefetch=prefetchers, details=True, **options)
    for run in result.runs:
        if run.error:
            assert run.config.policy in ("fbgemm-lfu", "static")
        else:
            assert run.totals.offload_efficiency <= run.totals.efficiency_ceiling, dict(run.config)


@pytest.mark.parametrize(
    ("profile", "options"),
    [
        ("read_iops = 1e5", {"mode": "infer"}),
        ("read_iops = 1e5\nwrite_bandwidth = '20MB/s'\nbusy_read_factor = 2", {}),
        ("read_iops = 1e5\nhost_row_us = 10\nhost_step_us = 500", {"warmup": 9}),
        ("write_bandwidth = '20MB/s'", {"init": "lazy", "l2": 300}),
        ("link_bandwidth = '20MB/s'", {"l2": 300}),
        ("read_iops = 1e5", {"ranks": 2, "sharding": "column"}),
        ("read_iops = 1e5", {"stack": "torchrec-ssd", "warmup": 9}),
        ("link_bandwidth = '1GB/s'", {"stack": "torchrec-uvm", "optimizer": "adam"}),
    ],
)
def test_it_is_all_but_reached_where_every_row_is_new(drive, profile, options):
    trace = sim.read_trace(np.arange(40_000), batch_size=100)
    options = {"cache": 256, "prefetch": "lookahead:1", "step_time": "0.5ms"} | options
    totals = run_of(trace, policy="lru", device=drive(profile), details=True, **options).totals
    assert 0.98 * totals.efficiency_ceiling < totals.offload_efficiency <= totals.efficiency_ceiling


def test_ranks_that_read_in_turns_still_share_their_drive(drive):
    bursts = np.arange(10_000).reshape(-1, 100).tolist()
    turns = {
        name: [rows * (at % 2 == own) for at, rows in enumerate(bursts)]
        for own, name in enumerate("ab")
    }
    trace = sim.read_trace({"step": list(range(100)), **turns}, columns="a,b")
    options = {"ranks": 2, "mode": "infer", "step_time": "0.1ms", "prefetch": "lookahead:4"}
    totals = run_of(trace, device=drive("read_iops = 1e5"), details=True, **options).totals
    assert totals.offload_efficiency == pytest.approx(0.1, rel=0.01)
    assert totals.efficiency_ceiling == pytest.approx(0.1, rel=0.01)


def test_a_rank_gets_ahead_while_the_warm_up_waits_for_another(drive):
    steady = np.arange(1000).reshape(-1, 10).tolist()
    first = [list(range(300))] + [[]] * 99
    trace = sim.read_trace({"step": list(range(100)), "a": first, "b": steady}, columns="a,b")
    options = {"ranks": 2, "ranks_per_host": 1, "mode": "infer", "step_time": "0.5ms", "warmup": 1}
    options |= {"cache": 400, "prefetch": "lookahead:35", "device": drive("read_iops = 1e4")}
    totals = run_of(trace, policy="lru", details=True, **options).totals
    assert totals.offload_efficiency <= totals.efficiency_ceiling < 1.01 * totals.offload_efficiency


def test_guesses_that_cost_nothing_do_not_put_a_steps_own_reads_off(drive):
    old, other, new = np.arange(300).reshape(3, 100).tolist()
    trace = trace_of([old, other, old, new])
    options = {"cache": 150, "init": "lazy", "device": drive("read_iops = 1000")}
    step = run_of(trace, policy="lru", prefetch=Clairvoyant(trace, 1, 0), **options).steps[2]
    assert step["speculative_reads"] == 50
    assert step["prefetch_duration_ms"] == pytest.approx(step["unique_misses"])


def test_it_is_null_where_it_was_not_worked_out():
    trace = sim.read_trace(zipf_ids(0, 60_000, [10**5]), batch_size=500)
    for options in (
        {"details": False},
        {"job_steps": 10**4},
        {"step_time": "0ms"},
        {"sample": 0.5},
    ):
        [run] = sim.simulate(trace, **{"details": True} | options).runs
        assert run.totals.efficiency_ceiling is None

"""`compare`: every scheme takes part, at equal memory, in order, and as `simulate` counts it."""

import shlex
from itertools import pairwise

import numpy as np
import pytest

import sim
from sim.counting.running import run_task
from sim.wording.ranking import why_it_waits
from ssdcache import InputError
from ssdcache.planner.policies import POLICIES
from ssdcache.planner.prefetchers import PREFETCHERS
from tests.support.traces import zipf_ids

JOB = {"cache": 1500, "step_time": "0.4ms", "device": "sata", "dim": 64}
FLAGS = ["--batch-size", 100, "--step-time", "0.4ms", "--device", "sata", "--dim", 64]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("compare") / "ids.npy"
    np.save(path, zipf_ids(0, 12_000, [20_000, 3000]))
    return path


@pytest.fixture(scope="module")
def trace(path):
    return sim.read_trace(path, batch_size=100)


@pytest.fixture(scope="module")
def ranking(trace):
    return sim.compare(trace, timelines=True, **JOB)


def moved(run):
    return run.totals.rows_read + run.totals.rows_written


def test_every_registered_scheme_takes_part_and_none_knows_the_future(ranking):
    names = {
        run.config[part].split(":")[0] for run in ranking.runs for part in ("policy", "prefetch")
    }
    assert names >= {*POLICIES, *PREFETCHERS} - {"belady"}
    assert not any(run.config.knows_future or run.error for run in ranking.runs)


def test_each_has_nearly_all_of_the_baselines_memory_and_no_more(ranking, trace):
    [alone] = sim.simulate(trace, **JOB).runs
    baseline = ranking.runs[ranking.baseline]
    assert (baseline.config, baseline.totals.stall_ms) == (alone.config, alone.totals.stall_ms)
    for run in ranking.runs:
        assert 0.97 * alone.totals.hbm_bytes < run.totals.hbm_bytes <= alone.totals.hbm_bytes


def test_bagpipe_has_the_longest_window_that_fits(ranking, trace):
    [run] = (run for run in ranking.runs if run.config.prefetch.startswith("bagpipe"))
    depth = run.config.steps_ahead
    assert trace.most_pinned(depth) <= run.config.cache_rows < trace.most_pinned(depth + 1)


def test_they_go_by_speed_and_then_by_reads_and_writes(ranking, trace):
    speeds = [run.totals.offload_efficiency for run in ranking.runs]
    assert all(own >= 0.99 * max(speeds[at:]) for at, own in enumerate(speeds))
    assert speeds[0] > 1.1 * speeds[ranking.baseline] > 1.1 * speeds[-1]
    slack = sim.compare(trace, **JOB | {"step_time": "50ms"})
    tied = [run for run in slack.runs if run.totals.offload_efficiency >= 0.99]
    assert len(tied) > 10 and all(moved(one) <= moved(other) for one, other in pairwise(tied))
    assert "FBGEMM's scheme is as fast, and the winner has" in slack.verdict


@pytest.mark.exhaustive(every=5)
@pytest.mark.parametrize(
    "options",
    [
        {"cache": 250},
        {"mode": "infer", "warmup": 0, "init": "lazy"},
        {"l2": 500, "ranks": 2, "sharding": "row", "warm_start": 10},
        {"stack": "torchrec-uvm", "cache": None, "load_factor": 0.1, "link": "1GB/s"},
        {"stack": "torchrec-ssd", "cache": "400KiB"},
    ],
)
def test_in_any_job_they_fit_and_stay_under_one_ceiling(path, options):
    ranking = sim.compare(path, batch_size=100, table_rows="20000,3000", **JOB | options)
    limit = ranking.runs[ranking.baseline].totals.scheme_bytes
    for totals in (run.totals for run in ranking.runs):
        assert totals.scheme_bytes <= limit
        assert totals.offload_efficiency <= totals.efficiency_ceiling == ranking.ceiling.efficiency
        assert totals.rows_read >= ranking.ceiling.rows_read
    assert all(each.scheme_bytes > limit for each in ranking.left_out)
    assert ranking.left_out or options != {"cache": 250}


def test_the_report_ends_its_table_with_the_ceiling_and_its_flags_repeat_the_best(
    cli, path, ranking
):
    cli("compare", path, "--cache", 1500, *FLAGS)
    header, *lines = cli.out.split("\n\n")[1].splitlines()
    assert header.split()[3:] == ["Speed", "Reads", "Writes", "Life", "Memory", "Sees"]
    assert len(lines) == len(ranking.runs) + 1 and "fbgemm (baseline)" in lines[ranking.baseline]
    assert lines[-1].split()[:2] == ["ceiling", f"{ranking.ceiling.efficiency:.1%}"]
    flags = shlex.split(cli.out.split("To run the best\n")[1].splitlines()[0], comments=True)
    [again] = cli.json("simulate", path, *FLAGS, *flags)["runs"]
    document = cli.json("compare", path, "--cache", 1500, *FLAGS)
    best = document["runs"][0]
    assert best.keys() == again.keys() and document["best"] == 0
    assert best["totals"] | {"efficiency_ceiling": None} == again["totals"]


def test_a_users_schemes_join_and_one_that_fails_fails_alone(cli, path, tmp_path, ranking):
    for name, body in (("next", "keys + 1"), ("broken", "1 / 0")):
        (tmp_path / f"{name}.py").write_text(
            f"class Own:\n    depth = 1\n    def predict(self, keys): return {body}\n"
            "def create(): return Own()\n"
        )
    own = [str(tmp_path / name) for name in ("next.py", "broken.py")]
    flags = "compare", path, "--cache", 1500, *FLAGS, "--prefetch", ",".join(own)
    *runs, failed = cli.json(*flags, status=1)["runs"]
    assert failed["config"]["prefetch"] == own[1] and "ZeroDivisionError" in failed["error"]
    assert len(runs) == len(ranking.runs) + 1 and own[0] in [r["config"]["prefetch"] for r in runs]


def test_one_that_knows_the_future_is_ranked_but_does_not_win(trace):
    ranking = sim.compare(trace, policy="belady", **JOB)
    assert (ranking.runs[0].config.policy, ranking.best) == ("belady", 1)
    assert "belady" not in ranking.verdict + ranking.best_flags


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("stack", ["ssdcache", "torchrec-ssd"])
def test_a_timeline_shows_the_runs_own_waits_and_one_job_at_a_time(trace, ranking, stack):
    if stack != "ssdcache":
        ranking = sim.compare(trace, timelines=True, stack=stack, backward_time="0.1ms", **JOB)
    for at, run in enumerate(ranking.runs):
        timeline = ranking.timelines[at]
        for step in timeline.steps[1:]:
            [record] = run.steps[run.steps["step"] == step]
            took = dict.fromkeys(["compute", "waiting", "reaching", "reads"], 0)
            for each in timeline.intervals:
                if each.step == step and each.activity in took:
                    took[each.activity] += each.end_ms - each.start_ms
            assert took["compute"] == pytest.approx(0.4)
            assert took["waiting"] + took["reaching"] == pytest.approx(record["stall_ms"], abs=1e-5)
            assert took["reads"] == pytest.approx(record["prefetch_duration_ms"], abs=1e-5)
        jobs = (i[2:] for i in timeline.intervals if i.activity in ("reads", "writes", "guesses"))
        assert all(one[1] <= other[0] + 1e-9 for one, other in pairwise(sorted(jobs)))
    assert "Its reads take" in why_it_waits(ranking.timelines[ranking.baseline])


@pytest.mark.parametrize("steps", [1, 2, 5000])
def test_a_trace_of_any_length_is_ranked(steps):
    ranking = sim.compare(zipf_ids(0, steps, [500]), batch_size=1, cache=64, timelines=True)
    assert len(ranking.timelines) == len(ranking.runs) > 10


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cache": "5%,10%"}, "--cache cannot be"),
        ({"policy": "lru,mru"}, "mru"),
        ({"step_time": "0ms"}, "above 0"),
        ({"job_length": "1h"}, "goes by the trace alone"),
        ({"place": "hbm:inf"}, "every table lies in HBM"),
    ],
)
def test_what_it_cannot_rank_is_refused(trace, options, words):
    with pytest.raises(InputError, match=words):
        sim.compare(trace, **options)


def test_a_sample_is_refused(path):
    with pytest.raises(InputError, match="needs a whole trace"):
        sim.compare(sim.read_trace(path, sample=0.5))


def test_it_simulates_on_no_more_threads_than_jobs(trace, ranking, monkeypatch):
    threads = set()

    def noted(parts, *arguments):
        threads.add(parts.jobs)
        return run_task(parts, *arguments)

    monkeypatch.setattr("sim.trials.local.run_task", noted)
    monkeypatch.setattr("sim.layout.layouts.cores", lambda: 8)
    assert sim.compare(trace, jobs=1, **JOB).to_dict() == ranking.to_dict()
    assert threads == {1}

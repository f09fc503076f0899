"""Any setting can be swept, and its runs are those that it gives one at a time."""

import re

import pytest

import sim
from sim.config.sweep import SETTINGS
from sim.counting import running
from ssdcache import InputError
from tests.support.traces import zipf_ids

HEIGHTS = [20_000, 3000, 40]
# Two values for each, and the other options that give them an effect.
CASES = {
    "stack": (["ssdcache", "torchrec-ssd"], {"optimizer": "adam"}),
    "policy": (["lru", "fifo"], {}),
    "prefetch": (["none", "lookahead:2"], {}),
    "cache": ([500, 900], {}),
    "load_factor": ([0.02, 0.04], {"cache": None}),
    "l2": ([0, 2000], {}),
    "l2_write_back": (["dirty", "all"], {"l2": 300, "mode": "infer"}),
    "admit_after": ([1, 2], {}),
    "warm_start": ([0, 9], {}),
    "warmup": ([0, 9], {}),
    "init": (["preload", "lazy"], {}),
    "mode": (["train", "infer"], {}),
    "step_time": (["30ms", "90ms"], {}),
    "backward_time": (["0ms", "19.9ms"], {"stack": "torchrec-ssd"}),
    "link": (["1GB/s", "2GB/s"], {"stack": "torchrec-uvm"}),
    "device": (["qlc", "sata"], {}),
    "drives": ([1, 2], {}),
    "shards": ([1, 4], {"stack": "torchrec-ssd"}),
    "io_uring": ([True, False], {"stack": "torchrec-ssd"}),
    "queue_depth": ([2, 8], {}),
    "dim": ([16, 32], {}),
    "dtype": (["fp32", "fp16"], {}),
    "optimizer": (["sgd", "adam"], {}),
    "job_steps": ([30, 5000], {}),
    "job_length": (["2s", "9s"], {}),
    "ranks": ([1, 2], {}),
    "ranks_per_host": ([1, 2], {"ranks": 2}),
    "sharding": (["table", "row"], {"ranks": 2}),
    "hbm_budget": (["1MiB", "3MiB"], {"place": "hbm:20"}),
    "dram_budget": (["1MiB", "3MiB"], {"place": "dram:20"}),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "trace.npz"
    sim.convert(zipf_ids(0, 6000, HEIGHTS), path, batch_size=100, table_rows=HEIGHTS)
    return path


def figures(run):
    return {key: value for key, value in run.to_dict().items() if key != "verdict"}


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_list_gives_the_runs_that_its_values_give_alone(path, name):
    values, others = CASES[name]
    options = {"cache": 640} | others
    swept = sim.simulate(path, **options | {name: values}).runs
    alone = [sim.simulate(path, **options | {name: value}).runs[0] for value in values]
    assert list(map(figures, swept)) == list(map(figures, alone))
    assert swept[0].totals != swept[1].totals


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "io_uring"])
def test_the_report_tells_the_runs_apart(cli, path, name):
    values, others = CASES[name]
    options = {"cache": 640} | others | {name: ",".join(map(str, values))}
    cli("simulate", path, *(f"--{k.replace('_', '-')}={v}" for k, v in options.items() if v))
    header, *rows = re.search(r"^Run .*\n.*\n.*", cli.out, re.MULTILINE)[0].splitlines()
    first, second = (row[len("Run") : header.index("Hit rate")] for row in rows)
    assert first != second


def test_a_setting_is_named_even_where_a_default_size_follows_from_it(cli, path):
    shown = cli("simulate", path, "--ranks", "1,3", "--prefetch", "lookahead:9")
    assert "Run L1 L1 rows Ranks Hit rate" in shown and "on a host" not in shown


def test_numbers_of_ranks_are_compared_by_the_memory_of_the_whole_job(cli, path):
    flags = "--ranks", "2,1", "--sharding", "row", "--step-time", "1s"
    assert "HBM are one rank's" in cli("simulate", path, *flags)
    tuning = sim.tune(path, ranks=[2, 1], sharding="row", step_time="1s", efficiency=0.9)
    two, one = (run.totals.hbm_bytes for run in tuning.runs)
    assert two < one < 2 * two and tuning.recommendation.config.ranks == 1
    assert tuning.alternatives[0].change == "--ranks 2"


def test_tune_shows_the_flags_of_a_change_whole(cli, path):
    flags = "--admit-after", "1,2", "--warm-start", "0,5", "--step-time", "1s"
    assert "--admit-after 2 --warm-start" in cli("tune", path, "--efficiency", 0.9, *flags)


def test_the_verdict_compares_a_setting_of_the_store(cli, path):
    flags = "--stack", "torchrec-ssd", "--cache", 640, "--step-time", "0.5ms"
    assert "8 shards wins" in cli("simulate", path, *flags, "--shards", "1,8")


def test_a_stack_is_not_swept_over_what_it_ignores(path):
    runs = sim.simulate(path, stack="torchrec-uvm,torchrec-ssd", shards="1,2").runs
    assert [(run.config.stack[-3:], run.config.shards) for run in runs] == [
        ("uvm", 1),
        ("ssd", 1),
        ("ssd", 2),
    ]


def test_commas_within_a_number_make_no_list(path):
    [run] = sim.simulate(path, job_steps="1,000").runs
    assert run.config.job_steps == 1000
    with pytest.raises(InputError, match="without commas"):
        sim.simulate(path, dim="1,024")
    with pytest.raises(InputError, match="--dim must be a whole number"):
        sim.mrc(path, dim="16,32")


def test_too_many_runs_are_refused_before_any_is_made(path):
    with pytest.raises(InputError, match="at most 10,000 runs"):
        sim.simulate(path, dim=range(1, 2000), warmup=range(2000), admit_after=range(1, 2000))


def test_runs_that_differ_only_behind_the_caches_share_their_counts(path, monkeypatch):
    counted, count = [], running.count
    monkeypatch.setattr(running, "count", lambda *given: counted.append(1) or count(*given))
    lists = {"drives": "1,2", "queue_depth": "4,8", "step_time": "1ms,5ms", "policy": "lru,fifo"}
    assert len(sim.simulate(path, ranks=2, **lists).runs) == 16 and len(counted) == 4


def test_a_replay_sweeps_its_store(path):
    quick = {"dim": 4, "step_time": "0ms", "page_cache": True}
    runs = sim.replay(path, shards="1,2", **quick).runs
    assert [(run.config.shards, run.replay.store.settings.shards) for run in runs] == [
        (1, 1),
        (2, 2),
    ]

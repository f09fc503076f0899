"""A replay of a job's ranks and caches, and the command for it that `tune` prints."""

import json
import os
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import sim
from ssdcache import Error, InputError, TraceRecorder
from ssdcache.stats.metrics import COUNTERS
from ssdcache.store.store import Store
from tests.support.traces import SSDCACHE, zipf_ids

# By name: height and dim.
TABLES = {
    "user": (10**7, 8),
    "item": (5 * 10**6, 16),
    "ad": (10**6, 8),
    "shop": (10**6, 16),
    "country": (50, 8),
}
OF_A_CACHE = (
    *("rank", "tables", "dim", "cache_rows", "l2_rows", "requested_indices", "unique_indices"),
    *("unique_misses", "rows_read", "rows_written", "pinned_rows", "resident_rows"),
)
JOB = {"stack": "torchrec-ssd", "step_time": "0ms"}
pytestmark = pytest.mark.usefixtures("idle_machine")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job") / "it's recorded"
    heights, dims = ({name: each[at] for name, each in TABLES.items()} for at in (0, 1))
    for rank in range(2):
        ids = zipf_ids(rank, 64 * 48, heights.values()).reshape(48, 64, -1)
        with TraceRecorder(folder, rank=rank, world_size=2, heights=heights, dims=dims) as recorder:
            for batch in ids:
                recorder.record(dict(zip(TABLES, batch.T, strict=True)))
    return folder


def figures(caches, names=OF_A_CACHE):
    caches = (cache if isinstance(cache, dict) else vars(cache) for cache in caches)
    return [{name: cache[name] for name in names} for cache in caches]


def moved(part):
    return part.rows_read + part.rows_written


class Windows(list):
    report = list.append


def test_the_ranks_of_a_host_run_together_and_count_as_simulate_does(recording, tmp_path):
    setup = JOB | {"cache": 640, "l2": 100, "place": "hbm:0-1MiB:inf", "warmup": 2}
    setup["table_ranks"] = "0,0,1,1,1"
    [whole], windows = sim.simulate(recording, **setup).runs, Windows()
    [run] = sim.replay(
        recording, verify=True, store_dir=tmp_path, reporters=[windows], **setup
    ).runs
    assert [cache.rank for cache in run.caches] == [0, 0, 1, 1]
    assert figures(run.caches) == figures(whole.caches)
    for name in ("step", *COUNTERS.names, "read_bytes", "written_bytes", "cache_bytes"):
        assert run.steps[name].tolist() == whole.steps[name].tolist(), name
    assert run.totals.rows_found == run.totals.rows_read and run.totals.rows_written
    assert run.totals.closing_flush_rows == whole.totals.closing_flush_rows
    assert run.replay.verified.rows == sum(cache.distinct_rows for cache in whole.caches)
    assert [w.averages["rows_read"] for w in windows] == [
        pytest.approx(run.steps["rows_read"].mean())
    ]
    assert run.verdict.startswith("These are all 4 caches of the job together, on 2 ranks.")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sharding", ["table", "row", "column"])
def test_the_busiest_host_or_cache_is_the_one_that_runs(recording, sharding):
    setup = JOB | {"ranks": 4, "ranks_per_host": 1, "sharding": sharding, "cache": 256}
    setup |= {"table_ranks": "3,2,0,0,1"} if sharding == "table" else {}
    [whole] = sim.simulate(recording, **setup).runs
    [host] = sim.replay(recording, page_cache=True, **setup).runs
    busiest = max(whole.hosts, key=moved)
    assert figures(host.caches) == figures(c for c in whole.caches if c.rank == busiest.host)
    assert (host.replay.replayed.host, moved(host.totals)) == (busiest.host, moved(busiest))
    [alone] = sim.replay(recording, page_cache=True, busiest_cache=True, **setup).runs
    assert figures(alone.caches) == figures([max(whole.caches, key=moved)])
    assert f"busiest of the job's {len(whole.caches)} caches alone" in alone.verdict


def test_one_of_a_host_s_caches_says_nothing_of_the_load_on_its_drive(recording):
    setup = JOB | {"ranks": 1, "cache": 256, "step_time": "1ms", "device": "sata", "max_steps": 20}
    [host] = sim.replay(recording, page_cache=True, **setup).runs
    [one] = sim.replay(recording, page_cache=True, busiest_cache=True, **setup).runs
    assert host.totals.drive_utilisation and host.hosts[0].drive_utilisation
    assert one.totals.drive_utilisation is one.hosts[0].drive_utilisation is None
    assert "also runs 1 other cache" in one.verdict and one.replay.prediction


def test_a_narrow_cache_is_not_shown_with_the_rows_of_a_wider_one(cli, recording):
    flags = "--stack torchrec-ssd --step-time 0ms --max-steps 9 --page-cache --busiest-cache"
    layout = "--table-ranks 0,1,0,1,0 --cache-sizes 32,4096"
    printed = cli("replay", recording, *flags.split(), *layout.split())
    assert "with caches of 32 x 32 B" in printed and "of cache; with all other" in printed


def test_a_rank_s_caches_take_turns_and_the_report_says_what_is_not_fbgemm_s(
    cli, recording, monkeypatch
):
    reading, overlaps, read = [], [], Store.read

    def slow_read(store, keys):
        reading.append(store)
        time.sleep(0.005)
        overlaps.append(len(reading) > 1)
        reading.remove(store)
        return read(store, keys)

    monkeypatch.setattr(Store, "read", slow_read)
    flags = shlex.split("--stack torchrec-ssd --ranks 1 --max-steps 12 --step-time 4ms --drives 2")
    printed = cli("replay", recording, *flags)
    assert overlaps and not any(overlaps)
    assert "No code of FBGEMM's ran" in printed and "stripe them under --store-dir" in printed
    [run] = cli.json("replay", recording, *flags)["runs"]
    assert run["per_step"]["read_duration_ms"]["min"] >= 2 * 5
    assert run["ranges"]["offload_efficiency_low"] <= run["totals"]["offload_efficiency"] < 0.5


def test_a_longer_job_sizes_the_caches_and_a_shorter_one_ends_the_replay(recording):
    setup = JOB | {"ranks": 1, "cache": 4000}
    [day] = sim.simulate(recording, job_steps=10**6, **setup).runs
    long, short = sim.replay(recording, job_steps=[10**6, 9], page_cache=True, **setup).runs
    assert [c.cache_rows for c in long.caches] == [c.cache_rows for c in day.caches]
    assert long.steps["rows_read"].tolist() == day.steps["rows_read"].tolist()
    assert any("only the recorded steps" in warning for warning in long.warnings)
    [nine] = sim.simulate(recording, job_steps=9, **setup).runs
    assert figures(short.caches) == figures(nine.caches) and short.totals.steps == 8


def tuned(cli, *arguments):
    """The recommendation, and the words of the command that the report prints."""
    found = cli.json("tune", *arguments)
    return found["recommendation"], shlex.split(found["replay_command"])


SSD = "--stack torchrec-ssd --step-time 1ms --efficiency 0.9"
TUNINGS = [
    f"{SSD} --ranks 3 --ranks-per-host 1 --job-length 24h --drives 4",
    f"{SSD} --ranks 2 --ranks-per-host 1 --sample 1/2 --job-length 1h",
    f"{SSD} --ranks 2 --ranks-per-host 1 --sharding row --no-io-uring --job-steps 30 "
    "--step-time 20ms",
    f"{SSD} --ranks 1 --place hbm:20 --hbm-budget 200MiB --step-time 20ms",
    f"{SSD} --ranks 1 --job-length 24h --dim 256 --dram-budget 64GiB --device sata",
    "--stack ssdcache --ranks 2 --ranks-per-host 1 --hit-rate 0.2 --step-time 1ms "
    "--policy lru,fifo --prefetch none,lookahead:2 --dram-budget 64MiB",
    "--stack ssdcache,torchrec-ssd --ranks 1 --hit-rate 0.2 --step-time 1ms",
]


@pytest.mark.exhaustive(every=len(TUNINGS))
@pytest.mark.parametrize("flags", TUNINGS)
def test_the_command_that_tune_prints_replays_what_it_chose(
    cli, recording, tmp_path, monkeypatch, flags
):
    monkeypatch.chdir(tmp_path)
    chosen, (_, *words) = tuned(cli, recording, *flags.split())
    [run] = cli.json(*words)["runs"]
    for name in chosen["config"].keys() - {"job_steps", "sample", "place"}:
        assert name.endswith("budget_bytes") or run["config"][name] == chosen["config"][name], name
    own = [chosen["caches"][number] for number in run["replayed"]["caches"]]
    estimated = "--sample" in flags or "--job-length" in flags
    names = OF_A_CACHE[:5] if estimated else OF_A_CACHE
    assert figures(run["caches"], names) == figures(own, names)
    # The same flags give `simulate` all the job's caches, however few of the steps it reads.
    [whole] = cli.json("simulate", *words[1:-2])["runs"]
    assert figures(whole["caches"][n] for n in run["replayed"]["caches"]) == figures(run["caches"])
    [brief] = cli.json("simulate", *words[1:-2], "--max-steps", 9)["runs"]
    assert figures(brief["caches"], OF_A_CACHE[:5]) == figures(chosen["caches"], OF_A_CACHE[:5])


@pytest.mark.exhaustive
def test_a_shell_runs_the_command_that_the_readme_s_line_prints(
    cli, recording, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    readme = (Path(sim.__file__).parents[1] / "README.md").read_text()
    [line] = re.findall(r"^ssdcache tune recorded (.*)", readme, re.MULTILINE)
    flags = recording, *line.split(), "--ranks", 8, "--step-time", "20ms"
    chosen, _ = tuned(cli, *flags)
    cli("tune", *flags)
    [printed] = re.findall(r"^  ssdcache (replay .*)", cli.out, re.MULTILINE)
    environment = os.environ | {"PYTHONPATH": str(Path(sim.__file__).parents[1])}
    shown = subprocess.check_output(
        f"{shlex.join(SSDCACHE)} {printed} --json", shell=True, env=environment
    )
    [run] = json.loads(shown)["runs"]
    assert figures(run["caches"], OF_A_CACHE[:5]) == figures(chosen["caches"], OF_A_CACHE[:5])
    assert len(run["replayed"]["ranks"]) > 2 and run["config"]["ranks"] == 8


def test_tune_names_no_file_that_a_replay_cannot_read_and_no_setup_that_it_cannot_run(
    cli, recording, tmp_path
):
    sim.convert(recording, tmp_path / "sample.npz", sample=0.5)
    printed = cli("tune", tmp_path / "sample.npz", "--hit-rate", 0.3)
    assert "the whole trace and its flags for TRACE ssdcache replay TRACE --" in printed
    assert sim.tune(recording, hit_rate=0.3, stack="torchrec-uvm").replay_command is None


def test_the_command_reads_a_trace_as_it_was_read_for_tune(cli, tmp_path):
    np.save(file := tmp_path / "ids.npy", zipf_ids(0, 6000, [5000, 900]))
    trace = sim.read_trace(file, batch_size=100, max_steps=50, table_rows=[5000, 900])
    found = sim.tune(trace, hit_rate=0.3)
    _, _, _, *flags, _, _ = shlex.split(found.replay_command)
    [run] = cli.json("simulate", file, *flags)["runs"]
    assert figures(run["caches"]) == figures(found.recommendation.caches)


@pytest.mark.parametrize(
    ("command", "flags", "words"),
    [
        ("simulate", "--cache-sizes 64,64,64", "ssdcache makes of these tables: 2, not 3"),
        ("simulate", "--cache-sizes 64,64 --cache 64", "takes the place of --cache"),
        ("simulate", "--table-ranks 0,1", "one for each table: 5, not 2"),
        ("simulate", "--table-ranks 0,1,0,1,0 --ranks 1", "'item' is on rank 1"),
        ("simulate", "--table-ranks 0,1,0,1,0 --sharding row", "for --sharding table"),
        ("simulate", "--table-tiers ssd,ssd,ssd,ssd,tape", "tape"),
        ("simulate", "--table-tiers ssd,ssd,ssd,ssd,readonly", "'country' is trained"),
        ("replay", "--place hbm:inf", "every table lies in HBM"),
        ("replay", "--place dram:0-1MiB:inf", "'country' lies in dram"),
        ("replay", "--frozen ad", "'ad' is frozen"),
    ],
)
def test_what_cannot_be_laid_out_or_replayed_is_refused(cli, recording, command, flags, words):
    assert words in cli.refused(command, recording, *flags.split())


def test_a_host_that_does_not_fit_is_refused_before_anything_is_stored(
    recording, tmp_path, monkeypatch
):
    setup = JOB | {"store_dir": tmp_path, "cache": 640}
    with pytest.raises(InputError, match=r"caches of a host may need .* of disk.*--busiest-cache"):
        sim.replay(recording, store_size="100PiB", **setup)
    memory = psutil.virtual_memory()._replace(available=2**28)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(InputError, match=r"of memory.* 256 MiB available.*--busiest-cache"):
        sim.replay(recording, **setup)
    if Path("/dev/shm").is_dir():
        with pytest.raises(InputError, match="--store-dir"):
            sim.replay(recording, busiest_cache=True, store_dir="/dev/shm", store_size="300MiB")
    assert not list(tmp_path.iterdir())
    assert sim.replay(recording, busiest_cache=True, **setup).runs[0].totals.rows_read


@pytest.mark.exhaustive
def test_more_ranks_than_cores_are_not_the_cache_s_fault(recording, monkeypatch):
    monkeypatch.setattr("sim.commands.replay.replay.cores", lambda: 1)
    [run] = sim.replay(recording, step_time="1us", max_steps=8).runs
    assert any("2 ranks shared 1 core" in warning for warning in run.warnings)
    assert "says little about the cache" in run.verdict and "miss less" not in run.verdict


@pytest.mark.exhaustive
def test_a_rank_s_error_is_the_run_s(recording, tmp_path):
    (own := tmp_path / "own.py").write_text(
        "import sys\n"
        "class Own:\n"
        "    name, depth = 'own', 0\n"
        "    def predict(self, keys):\n"
        "        assert not sys.argv[0].endswith('processes.py'), 'in a rank'\n"
        "        return keys[:0]\n"
        "def create(): return Own()\n"
    )
    with pytest.raises(Error, match=r"own.* failed.*in a rank"):
        sim.replay(recording, prefetch=own, step_time="0ms", store_dir=tmp_path)
    assert not list(tmp_path.glob("ssdcache-*"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", ["command", "rank"])
def test_a_process_that_is_killed_leaves_no_other_and_no_store(recording, tmp_path, victim):
    command = [*SSDCACHE, "replay", recording, "--store-dir", tmp_path, "--step-time", "2s"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while len(list(tmp_path.glob("*/rank_*"))) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        ranks = psutil.Process(process.pid).children()
        os.kill(process.pid if victim == "command" else ranks[0].pid, signal.SIGKILL)
        said = process.stderr.read()  # which the ranks hold open too
    assert len(ranks) == 2 and not list(tmp_path.iterdir())
    assert "Traceback" not in said and ("ended early" in said) == (victim == "rank")

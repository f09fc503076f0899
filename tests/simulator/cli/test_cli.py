import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

from sim.trials.local import LocalExecutor
from tests.support.exhaustive import all_in_ci
from tests.support.traces import SSDCACHE, zipf_ids

READERS = {
    "csv": pd.read_csv,
    "parquet": pd.read_parquet,
    "jsonl": lambda path: pd.read_json(path, lines=True),
}


@pytest.fixture
def trace(tmp_path):
    np.save(tmp_path / "trace.npy", zipf_ids(0, 30_000, [20_000, 500]))
    return tmp_path / "trace.npy"


def test_the_json_contract(cli, trace):
    result = cli.json("simulate", trace, "--policy", "fbgemm,lru", "--cache", "850")
    assert result["schema"] == 1
    assert {"steps": 30, "lookups": 60_000}.items() <= result["trace"].items()
    assert {"name": "0", "lookups": 30_000}.items() <= result["trace"]["tables"][0].items()
    run = result["runs"][0]
    assert {
        "policy": "fbgemm",
        "cache_rows": 832,
        "l2_rows": 0,
        "prefetch": "lookahead:1",
    }.items() <= run["config"].items()
    assert run["totals"]["steps"] == run["per_step"]["stall_ms"]["count"] == 29
    assert list(run["per_step"]["stall_ms"]) == [
        "median",
        "p10",
        "p90",
        "p99",
        "mean",
        "min",
        "max",
        "count",
    ]
    assert {"cache_rows", "unique_misses", "hit_rate"} <= cli.json("mrc", trace)["curve"][0].keys()
    assert cli.json("tune", trace, "--hit-rate", 0.5)["recommendation"].keys() == run.keys()


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("command", ["simulate", "replay"])
@pytest.mark.parametrize("suffix", READERS)
def test_the_steps_file_agrees_with_the_totals(cli, trace, command, suffix):
    out = trace.with_suffix(f".{suffix}")
    runs = cli.json(
        command,
        trace,
        "--cache",
        "1000,2000",
        "--warmup",
        3,
        "--step-time",
        "0ms",
        "--dim",
        4,
        "--steps-out",
        out,
    )["runs"]
    frame = READERS[suffix](out)
    assert list(frame.columns) == ["run", "step", *runs[0]["per_step"]]
    assert frame.step.tolist() == list(range(3, 30)) * 2
    for name in ("unique_misses", "stall_ms"):
        assert frame.groupby("run")[name].sum().tolist() == pytest.approx(
            [run["totals"][name] for run in runs]
        )


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("stacks", ["ssdcache,torchrec-ssd", "torchrec-ssd,torchrec-uvm"])
def test_a_metric_that_only_some_runs_have_is_null_in_the_others(cli, trace, suffix, stacks):
    out = trace.with_suffix(f".{suffix}")
    runs = cli.json("simulate", trace, "--stack", stacks, "--steps-out", out)["runs"]
    by_run = READERS[suffix](out).groupby("run").sum(min_count=1)
    assert sorted(run["totals"]["memtable_hits"] is None for run in runs) == [False, True]
    for number, run in enumerate(runs):
        for name in ("memtable_hits", "unique_misses", "stall_ms"):
            found = by_run[name][number]
            assert (None if pd.isna(found) else pytest.approx(found)) == run["totals"][name]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            "replay --step-time 1ms --dim 4 --device sata --details",
            "Predicted (drive rating, best case) against measured",
        ),
        ("simulate --ranks 2 --l2 1000 --place hbm:0-1MiB:inf --details", "hbm (inf), ssd (10)"),
        (
            f"simulate --policy {all_in_ci('all', otherwise='fbgemm,lru,arc')} --cache 2000 "
            "--prefetch none,lookahead:1,history:9 --details",
            "The knee",
        ),
        ("mrc --sample 0.5", "An estimate"),
        ("tune --efficiency 0.9 --step-time 4ms --dram-budget 12MiB", "cache_sets="),
        ("inspect", "took columns 0, 1"),
    ],
)
def test_each_report_prints(cli, trace, arguments, words):
    command, *flags = arguments.split()
    assert words in cli(command, trace, *flags)


def test_the_demo_fits_a_screen_and_leads_with_its_verdict(cli, idle_machine):
    assert cli("demo", "--step-time", "1ms", "--page-cache", "--dim", 8).startswith(
        "Your 1 ms step"
    )
    # What is measured can add a sentence, or wrap a line.
    assert "Try next" in cli.out and len(cli.out.splitlines()) <= 33


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--cache 12q", "--cache cannot be '12q'"),
        ("--cache 1,024", "'024'"),
        ("--cache 0", "from 1 to"),
        ("--cache 1e99", "at most 10^15 rows"),
        ("--l2 1e99%", "at most 1,000,000%"),
        ("--hbm-budget 1e30TB", "at most 1024PiB"),
        ("--step-time 1e99y", "at most 1d"),
        ("--step-time 1e-99s", "at least 0.001us"),
        ("--drives 99999999999999999999", "at most 1,000,000"),
        ("--policy mru", "choose from fbgemm"),
        ("--prefetch window", "window:N"),
        ("--prefetch window:3 --policy static", "no use for window:3"),
        ("--step-time 50", "unit"),
        ("--batch-size 0", "at least 1"),
        ("--dim x", "--dim"),
        ("--device floppy", "pcie4-tlc"),
        ("--warm-start 30", "leaves none"),
        ("--frozen users", "the tables are 0, 1"),
        ("--nonsense", "unrecognized"),
        ("--steps-out steps.xlsx", ".parquet"),
        ("--html no/such/folder/page.html", "cannot write"),
        ("missing.npy", "missing.npy: no such file"),
    ],
)
def test_bad_usage_exits_2_with_one_line(cli, trace, flags, words):
    assert words in cli.refused("simulate", trace, *flags.split())


def test_an_output_never_replaces_an_input(cli, trace):
    before = trace.read_bytes()
    assert "one of the inputs" in cli.refused("inspect", trace.parent, "--html", trace)
    assert trace.read_bytes() == before


def test_an_output_that_is_a_loop_of_links_is_refused(cli, trace, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for flag, path in (("--html", "loop"), ("--html", "loop/page"), ("--store-dir", "loop")):
        assert "symbolic links" in cli.refused("replay", trace, flag, tmp_path / path)


@pytest.mark.exhaustive
def test_a_name_that_the_terminal_cannot_show_is_spelled_out(tmp_path):
    (tmp_path / "ids.csv").write_text("größe_id\n1\n", "utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = subprocess.check_output([*SSDCACHE, "inspect", tmp_path / "ids.csv"], env=environment)
    assert b"gr\\xf6\\xdfe_id" in shown


@pytest.mark.parametrize(
    "arguments", ["simulate", "simulate --place hbm:0-1MiB:inf", "tune --hit-rate 0.5"]
)
def test_a_page_changes_nothing_in_the_json(cli, trace, arguments):
    command, *flags = arguments.split()
    page = trace.with_suffix(".html")
    assert cli.json(command, trace, *flags, "--html", page) == cli.json(command, trace, *flags)


def test_drawing_a_tuning_simulates_nothing(cli, trace, monkeypatch):
    counted, real = [], LocalExecutor.run
    monkeypatch.setattr(
        LocalExecutor, "run", lambda *arguments: counted.append(1) or real(*arguments)
    )
    cli("tune", trace, "--hit-rate", 0.5)
    without_page = len(counted)
    cli("tune", trace, "--hit-rate", 0.5, "--html", trace.with_suffix(".html"))
    assert len(counted) == 2 * without_page


def test_a_failed_run_is_named_and_the_others_are_shown(cli, trace):
    assert "Run 1 (0 rows) failed" in cli("simulate", trace, "--cache", "64,0,128", status=1)


def test_users_names_do_nothing_in_the_terminal(cli, tmp_path):
    (tmp_path / "[red].csv").write_text("[red]x_id,:smile:,\x1b[2Jy\n1,2,3\n")
    shown = cli("inspect", tmp_path / "[red].csv")
    assert "[red].csv" in shown and "[red]x_id, :smile:, \\x1b[2Jy" in shown and "\x1b" not in shown


def test_help_imports_nothing_slow():
    code = (
        "import sys; from sim.cli.parser import "
        "build_parser; build_parser().format_help(); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "numba", "rich", "pyarrow"} & set(loaded)


@pytest.mark.exhaustive(every=3)
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("arguments", "leftover"),
    [
        ("demo --step-time 1s --steps-out steps.csv", "*/rank_0/cache_0/shard-0"),
        ("generate --out big.parquet --steps 1000000", ".*.part"),
    ],
)
def test_a_signal_ends_a_command_and_leaves_nothing(tmp_path, stop, arguments, leftover):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [*SSDCACHE, *arguments.split()],
        cwd=tmp_path,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            while not list(tmp_path.glob(leftover)):
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(stop)
            assert process.communicate(timeout=10)[1] == "ssdcache: stopped\n"
        finally:
            process.kill()
    assert process.returncode == 128 + stop and not list(tmp_path.iterdir())

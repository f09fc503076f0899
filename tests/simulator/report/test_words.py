"""What the reports say, held against what a run of their advice gives."""

import pickle
import re
import shlex

import numpy as np
import pytest

import sim
from sim.cli.demo import TRY_NEXT
from sim.cli.parser import _COMMANDS
from sim.report.outline import Grid, Outline
from sim.report.terminal import print_outline
from ssdcache import TraceRecorder


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("words") / "trace.parquet"
    sim.generate(path, table_rows="200000,20000,500", steps=150)
    return path


def headline(cli):
    return " ".join(cli.out.split("\n\n")[0].split())


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        ("--stack torchrec-ssd --step-time 3ms", "too few are in flight", "--shards"),
        ("--device sata --step-time 5ms", "more than the drives can serve", "--drives"),
        ("--prefetch none --step-time 9ms", "waiting for reads", "--prefetch"),
        ("--step-time 0.25ms", "too few are in flight", "--queue-depth"),
        ("--stack torchrec-ssd --step-time 0.25ms", "too few are in flight", "--drives"),
        ("--step-time 1ms --job-steps 9000", "too few are in flight", "--queue-depth"),
    ],
)
def test_the_remedy_works_and_less_would_not(cli, trace, flags, cause, remedy):
    def run(*more):
        return cli.json("simulate", trace, "--cache", 6000, *flags.split(), *more)["runs"][0]

    slow = run()
    step_ms = slow["config"]["step_time_ms"]
    becomes = re.search(rf"Your {step_ms:g} ms step becomes ([\d.]+) ms", slow["verdict"])
    waited_ms = slow["totals"]["stall_ms"] / slow["totals"]["steps"]
    assert float(becomes[1]) == pytest.approx(step_ms + waited_ms, rel=0.01)
    advice = re.search(r"keep its speed \((.*?)\)", slow["verdict"])[1].split()
    assert cause in slow["verdict"] and remedy in advice
    assert "keeps its speed" in run(*advice)["verdict"]
    at = advice.index(remedy) + 1
    advice[at] = int(advice[at]) - 1 if advice[at].isdigit() else "none"
    assert "step keeps its speed" not in run(*advice)["verdict"]


def test_simulate_finds_a_cure_wherever_tune_does(trace):
    job = {"step_time": "0.2ms", "device": "sata"}
    tuning = sim.tune(trace, efficiency=0.99, ssd_life=0, hbm_budget="2MiB", place="ssd:inf", **job)
    [cure] = tuning.remedies
    [run] = sim.simulate(trace, cache=tuning.closest.config.cache_rows, **job).runs
    assert cure.drives > 16 and f"would keep its speed ({cure.change})" in run.verdict


def test_a_burst_that_no_hardware_hides_gets_a_deeper_lookahead(tmp_path):
    (tmp_path / "host.toml").write_text("host_read_us = 100")
    sizes = np.tile([1, 1, 1, 1, 1, 1, 1, 290], 20)
    bursts = {"step": np.repeat(np.arange(len(sizes)), sizes), "item_id": np.arange(sizes.sum())}
    job = {"cache": 3000, "step_time": "10ms", "device": tmp_path / "host.toml"}
    assert "(--prefetch lookahead:4)" in sim.simulate(bursts, **job).runs[0].verdict
    assert "keeps its speed" in sim.simulate(bursts, prefetch="lookahead:4", **job).runs[0].verdict


def test_no_remedy_is_promised_where_io_cannot_help(trace):
    [run] = sim.simulate(trace, stack="torchrec-uvm", cache=3000, step_time="5us").runs
    assert "cross the link" in run.verdict and "It has to miss less" in run.verdict
    assert pickle.loads(pickle.dumps(run)).verdict == run.verdict


@pytest.mark.parametrize(
    "flags", ["", "--stack torchrec-ssd --ranks 8 --l2 1GiB --job-length 24h --cache 2000"]
)
def test_one_setup_takes_about_thirty_lines_with_its_warnings_on_top(cli, trace, flags):
    cli("simulate", trace, "--prefetch", "lookahead:9", *flags.split())
    lines = cli.out.splitlines()
    assert len(lines) <= 37 and max(map(len, lines)) <= 100
    assert cli.out.count("Warning") == headline(cli).count("Warning") >= bool(flags)
    detailed = cli("simulate", trace, *flags.split(), "--details")
    assert "Drives needed" in detailed and "Left out for width" not in detailed


def test_conflict_misses_are_a_figure_and_no_warning(cli, trace):
    flags = "simulate", trace, "--cache", sim.read_trace(trace).most_pinned(1) + 32
    [run] = cli.json(*flags)["runs"]
    share = run["totals"]["conflict_unique_misses"] / run["totals"]["unique_misses"]
    assert share > 0.01 and run["warnings"] == []
    assert f"{share:.1%} are conflict misses" in cli(*flags)


def test_details_have_bytes_first_counts_for_a_step_and_no_empty_rows(cli, trace):
    flags = "simulate", trace, "--cache", 6016, "--mode", "infer", "--details"
    [run] = cli.json(*flags)["runs"]
    shown, steps = cli(*flags), run["totals"]["steps"]
    assert "L1 2.94 MiB (6,016 rows)" in shown
    assert f"Misses {run['totals']['unique_misses'] / steps:,.0f} a step" in shown
    assert f"C1 ssd {run['tables'][0]['unique_misses'] / steps:,.0f} C2" in shown
    assert "rows_read" in shown and "rows_written" in run["per_step"]
    assert not re.search("rows_written|Written|l2_hits|Writes p90", shown)


def test_the_shards_that_a_warning_names_use_every_drive(trace):
    job = {"stack": "torchrec-ssd", "cache": 6000, "drives": 3}
    assert "Give --shards 3 " in " ".join(sim.simulate(trace, **job).runs[0].warnings)
    assert "--shards" not in " ".join(sim.simulate(trace, shards=3, **job).runs[0].warnings)


def test_a_sweep_calls_no_run_cheapest_that_needs_a_drive_more(cli, trace):
    flags = "simulate", trace, "--stack", "torchrec-uvm,torchrec-ssd", "--step-time", "50ms"
    uvm, ssd = (run["totals"] for run in cli.json(*flags)["runs"])
    assert ssd["hbm_bytes"] < uvm["hbm_bytes"] and ssd["dram_bytes"] > uvm["dram_bytes"]
    cli(*flags)
    assert "The one with the least HBM that keeps up with your 50 ms step is run 1" in headline(cli)


def test_a_report_ends_with_the_files_that_were_written(cli, trace, tmp_path):
    files = [tmp_path / name for name in ("stats.json", "caches.py")]
    flags = "--stack", "torchrec-uvm", "--hit-rate", 0.4, "--ranks", 2
    printed = cli("tune", trace, *flags, "--export", files[0], "--export-torchrec", files[1])
    assert cli.out.split()[-3:] == ["Wrote", *map(str, files)] and all(f.exists() for f in files)
    assert "--export-torchrec" not in printed and "--export-torchrec" in cli("tune", trace, *flags)


def test_tune_says_what_a_replay_of_its_first_steps_will_show(cli, trace):
    flags = "tune", trace, "--hit-rate", 0.8, "--step-time", "20ms", "--job-length", "24h"
    start = cli.json(*flags)["slow_start"]
    rate, steps = start["figures"]["hit_rate"], start["steps"]
    assert f"expect a hit rate of {rate:.1%} in the first {steps:,} steps" in cli(*flags)


def test_a_sweep_names_the_best_policy_at_each_size(cli, trace):
    flags = "simulate", trace, "--policy", "fbgemm,fifo,s3fifo,belady", "--cache", "3010,9010"
    result = cli.json(*flags)
    misses = np.reshape([run["totals"]["unique_misses"] for run in result["runs"]], (4, 2))
    gains = 1 - misses[2] / misses[0]
    assert [(c["best"], c["against"]) for c in result["comparisons"]] == [(4, 0), (5, 1)]
    assert [c["gain"] for c in result["comparisons"]] == pytest.approx(gains)
    cli(*flags)
    low, high = sorted(gains)
    assert f"s3fifo wins in both cases, with {low:.1%} to {high:.1%} fewer misses than fbgemm" in (
        headline(cli)
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--prefetch lookahead:4,none,lookahead:1", "lookahead:1 wins, with steps"),
        ("--stack torchrec-ssd,torchrec-uvm --drives 1,2", "torchrec-uvm wins"),
        ("--drives 1,2", "1 drive and 2 drives are equally fast"),
        ("--policy lru,belady", "belady, which knows the future, wins"),
        ("--policy lru,fifo --cache 200%", "lru and fifo miss equally often"),
        ("--cache 3000,9000 --step-time 0ms", "From 1.45 MiB to 4.39 MiB of L1, the hit rate goes"),
        ("--cache 3000,4000 --step-time 1ms", "None keeps up. In the best, run 1"),
    ],
)
def test_a_sweep_compares_like_with_like(cli, trace, flags, words):
    cli("simulate", trace, "--step-time", "3ms", *flags.split())
    assert words in headline(cli)


def test_of_schemes_that_are_as_fast_the_one_that_reads_and_writes_less_wins(cli, trace):
    flags = (
        "simulate",
        trace,
        "--policy",
        "lru",
        "--step-time",
        "9ms",
        "--cache",
        6000,
        "--prefetch",
    )
    result = cli.json(*flags, "lookahead:1,window:16")
    plain, window = (r["totals"]["rows_read"] + r["totals"]["rows_written"] for r in result["runs"])
    saved = f"{1 - window / plain:.1%} fewer reads and writes"
    assert f"window:16 wins, with {saved} than lookahead:1." in cli(*flags, "lookahead:1,window:16")
    verdict = cli(*flags, "none,lookahead:1,window:16")
    assert "window:16 wins, with steps" in verdict and saved in verdict


def test_prefetchers_are_compared_though_each_brings_its_own_policy(trace):
    prefetch = "lookahead:1,bagpipe:3,window:16"
    for policy, groups in ((None, [[0, 1, 2]]), ("lru,fifo", [[0, 1, 2], [1, 3, 4]])):
        result = sim.simulate(trace, policy=policy, prefetch=prefetch, cache=6000)
        contests = [each for each in result.comparisons if each.setting == "prefetch"]
        assert [each.runs for each in contests] == groups
        assert {result.runs[each.best].config.prefetch for each in contests} == {"window:16"}


def test_jobs_of_different_lengths_are_compared_by_the_step(trace):
    result = sim.simulate(trace, policy="lru,fbgemm", step_time="10ms,40ms", job_length="1h")
    assert [contest.runs for contest in result.comparisons] == [[0, 2], [1, 3]]


def test_a_wide_table_neither_wraps_nor_splits(capsys):
    headers = ["Name", *(f"Column {number}" for number in range(12))]
    rows = [[f"{'long' * 30}_{end}", *["1,000,000"] * 12] for end in "ab"]
    print_outline(Outline("Wide.", [Grid("", headers, rows)]))
    _, _, header, first, second, *note = capsys.readouterr().out.splitlines()
    assert len(header) == len(first) == len(second) <= 100
    assert "_a " in first and "_b " in second and "Column 11" in " ".join(note)


@pytest.mark.exhaustive
def test_the_demo_is_a_setup_worth_having_and_its_suggestions_answer(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [run] = cli.json("demo", "--page-cache", "--dim", 8, "--step-time", "1ms")["runs"]
    assert run["totals"]["lookup_hit_rate"] > 0.9 and not run["totals"]["too_short"]
    assert run["totals"]["full_memory_share"] < 0.01
    commands = filter(None, (shlex.split(line, comments=True)[1:] for line in TRY_NEXT))
    answers = "Wrote", "use torchrec-ssd with", "fewer reads and writes", "Long enough"
    for command, answer in zip(commands, answers, strict=True):
        cli(*command)
        assert answer in headline(cli) and "Warning" not in cli.out


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(_COMMANDS.keys() - {"calibrate", "demo"}))
def test_the_examples_in_the_help_run(cli, capsys, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    sim.generate("trace.parquet", table_rows="200000,20000,500", steps=40)
    if name == "diagnose":
        with TraceRecorder("recorded") as recorder:
            for ids in np.random.default_rng(0).integers(0, 20_000, (60, 200)):
                recorder.record({"item": ids})
        cli("replay", "recorded", "--step-time", "1ms", "--log", "--report-every", 10)
        (tmp_path / "train.log").write_text(cli.err)
    with pytest.raises(SystemExit):
        cli(name, "--help")
    opening = capsys.readouterr().out.partition("what most people need")[0]
    first, second = re.findall(r"^  ssdcache (.*)", opening, re.MULTILINE)
    assert cli(*first.split()) and cli(*second.split())


def test_a_recording_of_several_ranks_is_sized_for_their_number(tmp_path):
    for rank in range(2):
        with TraceRecorder(tmp_path / "recorded", rank=rank, world_size=2) as recorder:
            recorder.record({"item": [rank, 5]})
    sim.convert(tmp_path / "recorded", tmp_path / "prepared.npz")

    def warnings(name, **options):
        return " ".join(sim.simulate(tmp_path / name, cache=64, **options).runs[0].warnings)

    assert "only 1 of the 2 ranks" in warnings("prepared.npz")
    assert "ranks" not in warnings("recorded", ranks=1)
    assert "only 1 of the 2 ranks" in warnings("recorded")
    assert "ranks" not in warnings("recorded", ranks=2, sharding="row")


def test_a_rank_with_a_tiny_table_does_not_keep_l1_from_filling(trace):
    def fills_at(cache):
        [run] = sim.simulate(trace, ranks=3, cache=cache, job_steps=10**5).runs
        return run.extrapolation.fills_at_step

    assert 0 < fills_at(4000) < 50 and fills_at(10**6) is None


def test_a_sweep_over_drives_speaks_of_wear_and_one_over_depths_of_ties(cli, trace):
    cli("simulate", trace, "--cache", 4000, "--drives", "1,4")
    assert re.search(r"lasts from .* in run 0 .* in run 1 \(4 drives\)", headline(cli))
    cli("simulate", trace, "--step-time", "3ms", "--prefetch", "none,lookahead:1,lookahead:2")
    assert "lookahead:1 wins" in headline(cli) and "as fast with lookahead:2." in headline(cli)

"""Reading logs as jobs write them."""

import bz2
import gzip
import json
import lzma
import random
import tracemalloc
from itertools import chain

import pytest

import sim
from ssdcache import InputError
from tests.support.exhaustive import all_in_ci
from tests.support.fbgemm_log import Ssd, Uvm, counts, logged

SMALL, LARGE = counts(4000, 1000, 20), counts(9000, 3000, 1500)
OWN = "steps {}-{}, per step: hit_rate=0.9 requested_indices={} unique_indices={} unique_misses={}"
# As release 35cf22f logs a window, without the events that are not read.
RELEASED = """\
steps {0}-{1}: ssd_tbe.prefetch.cache_stats.num_calls = 1
steps {0}-{1}: ssd_tbe.prefetch.cache_stats_by_data_size.num_calls = 512
steps {0}-{1}: ssd_tbe.prefetch.cache_stats.num_requested_indices = 2717.46
steps {0}-{1}: ssd_tbe.prefetch.cache_stats.num_unique_indices = 732.68
steps {0}-{1}: ssd_tbe.prefetch.cache_stats_by_data_size.num_unique_indices = 375132.16
steps {0}-{1}: ssd_tbe.prefetch.cache_stats.num_unique_misses = 109.11
steps {0}-{1}: ssd_tbe.prefetch.cache_stats_by_data_size.num_unique_misses = 55864.32
steps {0}-{1}: tbe.prefetch_duration_us = 45868.66448
steps {0}-{1}: ssd.io_duration.read_us = 43455.95902
steps {0}-{1}: ssd.io_duration.write.fwd_l1_eviction_us = 4836.65317
steps {0}-{1}: ssd.io_duration.write.bwd_l1_cnflct_miss_write_back_us = 1.123559983"""


def released(windows=3):
    return [
        line
        for at in range(windows)
        for line in RELEASED.format(100 * at + 1, 100 * at + 100).splitlines()
    ]


def own(counters, windows=6):
    return [OWN.format(10 * at, 10 * at + 9, *counters) for at in range(windows)]


KINDS = {
    "ssd": lambda counters: logged((Ssd(), counters)),
    "uvm": lambda counters: logged((Uvm(prefetch_ms=1.0, wait_ms=counters[2] / 100), counters)),
    "own": own,
}


def triple(figures):
    names = "requested_indices", "unique_indices", "unique_misses"
    return pytest.approx([figures[name] for name in names], rel=2e-3)


def by_cache(found):
    return [(cache.rank, round(cache.measured.unique_misses)) for cache in found.caches]


@pytest.mark.parametrize("steps", [11, 61])
@pytest.mark.parametrize(
    "cache",
    [
        Ssd,
        lambda: Ssd(dim=100),
        Uvm,
        lambda: Uvm(dim=36, prefetch_ms=1.0),
        lambda: Uvm(prefetch_ms=1.0, passes=3),
    ],
)
def test_counts_are_those_of_a_step_even_in_the_first_window(diagnosed, cache, steps):
    found = diagnosed(logged((cache(), LARGE), steps=steps))
    assert LARGE[:3] == triple(found.measured)
    assert found.measured.hit_rate == pytest.approx(0.5, abs=1e-3)


def test_a_count_that_fbgemm_rounds_down_is_taken_from_its_bytes(diagnosed):
    found = diagnosed(logged((Ssd(), lambda step: counts(misses=step % 2))))
    assert found.recent.unique_misses == 0.5


def test_a_log_that_begins_late_has_no_first_window(diagnosed):
    lines = logged((Ssd(), LARGE))
    for first in ("#40]", "#60]"):
        found = diagnosed(lines[next(at for at, line in enumerate(lines) if first in line) :])
        assert found.measured.unique_indices == 3000 and "first" not in str(found.corrections)


PREFIXES = [
    "[rank{rank}]:INFO:root:{line}",
    "[default{rank}]:2026-03-01 10:00:00,123 INFO {line}",
    " {rank}: I0301 10:00:00.123456 14023 runtime_monitor.py:98] {line}",
    "0: [default{rank}]:{line}",
    "[1,{rank}]<stderr>:{line}",
    "\x1b[32m[RANK \x1b[1m{rank}\x1b[0m]\x1b[0m {line}\x1b[0m\r",
    "{rank}: \rEpoch 1:  45%|####  | 45/100 [00:12<00:15]{line}",
    "local_rank=0 node_rank=0 global_rank={rank} ranking.py:12 {line}",
    '{{"message": {quoted}, "level": "INFO", "rank": {rank}, "time": 1772359200.5}}',
    '{{"log":"{rank}: {line}\\n","stream":"stderr"}}',
]


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_stay_apart_behind_any_prefix(diagnosed, kind):
    logs = [KINDS[kind](counters) for counters in (SMALL, LARGE)]
    for prefix in PREFIXES:
        lines = [
            text
            for pair in zip(*logs, strict=True)
            for rank, line in enumerate(pair)
            for text in (
                prefix.format(rank=rank, line=line, quoted=json.dumps(line)),
                "steps 1-100: loss = 0.31 on rank 5",
            )
        ]
        found = diagnosed(lines)
        assert by_cache(found) == [(0, 20), (1, 1500)], prefix
        assert triple(found.measured) == [13000, 4000, 1520] and not found.warnings
        assert "rank 1" in found.verdict


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prefix", ["", "I0301 10:00:00.1 400{} a.py:1] "])
def test_ranks_that_are_not_named_stay_apart(diagnosed, kind, prefix):
    logs = [KINDS[kind](counters) for counters in (SMALL, LARGE)]
    pairs = zip(*logs, strict=True)
    found = diagnosed([prefix.format(at) + line for two in pairs for at, line in enumerate(two)])
    assert sorted(misses for _, misses in by_cache(found)) == [20, 1500]


@pytest.mark.parametrize("without", ["no line", "tbe_id"])
def test_a_process_s_caches_stay_apart(diagnosed, without):
    lines = logged(
        (Ssd(number=0, prefetch_us=100), SMALL),
        (Ssd(number=1, dim=64, prefetch_us=9000), LARGE),
        (Ssd(number=2, dim=32, prefetch_us=200), SMALL),
    )
    caches = diagnosed([line for line in lines if without not in line]).caches
    assert [(c.row_bytes, c.measured.unique_misses) for c in caches] == [
        (512, 20),
        (256, 1500),
        (128, 20),
    ]
    assert [cache.measured.prefetch_duration_ms for cache in caches] == [0.1, 9, 0.2]


def test_ranks_that_log_only_their_prefetch_count_towards_the_slowest(diagnosed):
    logs = [
        logged((Ssd(prefetch_us=us), SMALL), reports=not rank) for rank, us in enumerate([90, 8000])
    ]
    found = diagnosed([f"[rank{rank}]:{line}" for rank, own in enumerate(logs) for line in own])
    assert triple(found.measured) == SMALL[:3] and found.measured.prefetch_duration_ms == 8
    assert found.cause == "prefetch" and "rank 1" in found.verdict


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_restart_the_verdict_is_of_the_last_run(diagnosed, kind):
    found = diagnosed(KINDS[kind](LARGE) + KINDS[kind](SMALL))
    assert by_cache(found)[0][1:] == (760,) and len(found.caches) == 1
    assert triple(found.recent) == SMALL[:3] and found.cause == "nothing"
    assert "1 restart" in found.warnings[0]


@pytest.mark.parametrize("kind", KINDS)
def test_several_files(saved, tmp_path, kind):
    small, large = KINDS[kind](SMALL), KINDS[kind](LARGE)
    saved(small, "ranks/rank_2.log"), saved(large, "ranks/rank_10.log"), saved(["a"], "ranks/b.txt")
    found = sim.diagnose(tmp_path / "ranks")
    assert by_cache(found) == [(2, 20), (10, 1500)] and "b.txt" in found.warnings[0]

    later = next(at for at, line in enumerate(large) if "#40]" in line or "steps 30" in line)
    saved(large[later:], "rotated.log"), saved(large[:later], "rotated.log.1")
    found = sim.diagnose(tmp_path / "rotated*")
    assert len(found.caches) == 1 and not found.warnings and triple(found.measured) == LARGE[:3]

    copies = [saved(large, "stdout"), saved([f"[rank0]:{line}" for line in large], "copy")]
    assert by_cache(sim.diagnose(copies)) == [(0, 1500)]


def test_the_times_tell_a_restart_s_file_from_another_rank_s(saved):
    def file(name, hour, counters):
        return saved([f"{hour}:0{at}:00 {line}" for at, line in enumerate(own(counters))], name)

    first = file("a", 10, LARGE)
    assert by_cache(sim.diagnose([first, file("b", 11, SMALL)])) == [(None, 760)]
    assert by_cache(sim.diagnose([first, file("b", 10, SMALL)])) == [(None, 1500), (None, 20)]


@pytest.mark.parametrize("kind", KINDS)
def test_two_handlers_do_not_double_the_counts(diagnosed, kind):
    for second in ("", "rank 0 "):
        lines = chain(*((line, second + line) for line in KINDS[kind](LARGE)))
        assert triple(diagnosed(lines).measured) == LARGE[:3]


@pytest.mark.parametrize("kind", ["ssd", "uvm"])
def test_lines_that_are_cut_off_change_no_count(tmp_path, kind):
    logs = [KINDS[kind](counters) for counters in (SMALL, LARGE)]
    lines = [f"[rank{r}]:{x}" for two in zip(*logs, strict=True) for r, x in enumerate(two)]
    for seed in range(all_in_ci(100, otherwise=15)):
        draw = random.Random(seed)
        (tmp_path / "cut").write_text(
            "".join(
                line[: draw.randrange(len(line))] + draw.choice(["", "\n"])
                if draw.random() < 0.05
                else f"{line}\n"
                for line in lines
            )
        )
        caches = sim.diagnose(tmp_path / "cut").caches
        assert [triple(c.measured) for c in caches] == [SMALL[:3], LARGE[:3]], seed


def test_a_number_that_the_file_s_end_cuts_off_is_not_believed(tmp_path):
    for lines, name in ((released(), "read_duration_ms"), (own(LARGE), "unique_misses")):
        text = "\n".join(lines)
        (tmp_path / "cut").write_text(text)
        whole = sim.diagnose(tmp_path / "cut").measured
        for end in range(len(text) - 240, len(text), all_in_ci(1, otherwise=3)):
            (tmp_path / "cut").write_text(text[:end])
            assert sim.diagnose(tmp_path / "cut").measured[name] == pytest.approx(whole[name])


def test_the_lines_of_the_last_release(diagnosed):
    measured = diagnosed(released()).measured
    assert triple(measured) == [2717.46, 732.68, 109.11]
    assert measured.read_duration_ms == pytest.approx(43.456, abs=1e-3)
    assert measured.write_duration_ms == pytest.approx(4.838, abs=1e-3)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_compression_a_bom_and_bytes_that_are_no_text(tmp_path, pack):
    text = "\ufeff" + "\r\n".join(logged((Ssd(), LARGE)))
    (tmp_path / "log").write_bytes(pack(text.encode() + b"\n\xff\x00\xfe\n"))
    assert triple(sim.diagnose(tmp_path / "log").measured) == LARGE[:3]


def test_what_is_no_log_is_refused(cli, saved, tmp_path):
    assert "LOG_STATS_EVERY" in cli.refused("diagnose", saved(["user,item", "1,2"]))
    assert "LoggingReporter" in cli.refused("diagnose", saved([]))
    assert "no such file" in cli.refused("diagnose", tmp_path / "absent")
    (tmp_path / "wide").write_text("\n".join(released()), "utf-16")
    assert "--encoding utf-16" in cli.refused("diagnose", tmp_path / "wide")
    assert cli.json("diagnose", tmp_path / "wide", "--encoding", "utf-16")["cause"] == "reads"
    with pytest.raises(InputError, match="must be a path"):
        sim.diagnose(7)


def test_no_break_spaces_are_spaces(diagnosed):
    copied = [line.replace(" unique", "\xa0unique") for line in own(SMALL)]
    assert copied != list(own(SMALL))
    assert diagnosed(copied).to_dict() == diagnosed(own(SMALL)).to_dict()


@pytest.mark.parametrize("command", ["simulate", "inspect", "tune", "mrc", "compare", "replay"])
def test_the_trace_commands_refuse_a_log(cli, saved, command):
    chatter = ["NCCL INFO 1 2 3"] * 20_000
    as_json = [json.dumps({"step": 1, "message": line}) for line in released()]
    for lines in (released(), chatter + KINDS["ssd"](SMALL), own(SMALL), as_json):
        assert "`ssdcache diagnose`" in cli.refused(command, saved(lines))


@pytest.mark.exhaustive
def test_absurd_numbers_are_left_out(cli, saved):
    for number in ("nan", "inf", "-5", "1e999", "1e-320", "9" * 5000, "0"):
        for kind in KINDS.values():
            lines = kind(counts(4000, 1000, 20))
            for old in ("512", "1000", "20", "10240"):
                spoilt = [x.replace(f" {old} ", f" {number} ") for x in lines]
                spoilt = [x.replace(f"={old}", f"={number}") for x in spoilt]
                assert cli.json("diagnose", saved([*spoilt, *lines]))["verdict"]


@pytest.mark.exhaustive
def test_memory_does_not_follow_the_other_output(tmp_path):
    with (tmp_path / "log").open("w") as file:
        for line in logged((Ssd(), LARGE)):
            file.write(("loss 0.3 after some steps " * 20 + "\n") * 200 + f"{line}\n")
        file.write("[Batch #1][TBE:][Table:" * 200_000)
    tracemalloc.start()
    found = sim.diagnose(tmp_path / "log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert triple(found.measured) == LARGE[:3] and peak < (tmp_path / "log").stat().st_size / 4

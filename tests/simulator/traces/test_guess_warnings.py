"""No guess is silent, the flags that its warning names end it, and `inspect` shows the result."""

import os
import re
import shlex
import struct

import libcachesim
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sim
from sim.report.outline import Outline
from sim.report.terminal import print_outline
from ssdcache import InputError, TraceRecorder
from tests.support.traces import counts_by_table

CRITEO = "".join("\t".join(["1", *["5"] * 13, *[f"{n:08x}"] * 26]) + "\n" for n in (10, 11))
COUNTED = "2 9 8\n1 9\n3 7 8 9\n2 7 9\n"
DASHES = "201-70,9-4\n202-70,9-5\n"
# Each file, some flags that it must be offered, and the lookups and distinct rows that they give.
GUESSED = {
    "a count first": (COUNTED, "--format user-items --columns items", (8, 3)),
    "lists as lines": ("4 5 6\n5 6 7\n", "--delimiter none --list-separator space", (6, 4)),
    "dashes": (DASHES, "--list-separator -", (8, 6)),
    "other marks": ("user_id,seen\n1,4_5\n1,5\n", "--list-separator _", (5, 3)),
    "a control character": ("user_id,tag_ids\n1,4\x025\n", r"--list-separator '\x02'", (3, 3)),
    "words": ("tags\na b\nb c d\na c\n", "--list-separator space", (7, 4)),
    "words that never recur": (
        "user_id,tag_ids\n1,a b\n2,c d e\n",
        "--list-separator space",
        (7, 7),
    ),
    "words among lists": ("user_id,tag_ids\n1,a1 b2\n2,c d4\n", "--list-separator space", (6, 6)),
    "late lists": ("item_ids\n" + "4\n" * 300 + "4-5\n" * 9, "--list-separator -", (318, 2)),
    "a history": ("user_id,hist_item_id\n1,4_5\n1,5\n", "--list-separator _", (5, 3)),
    "other calls": ('a_id,b_ids\n1,"deque([4, 5])"\n', "--list-separator none", (2, 2)),
    "full-width commas": ("a_id,b_ids\n1,4\uff0c5\n1,5\n", "--list-separator '\uff0c'", (5, 3)),
    "another script": ("a_id,b_ids\n1,动作、喜剧\n1,喜剧\n", "--list-separator '、'", (5, 3)),
    "bars": ("item_id\n4|5\n4|6\n", "--list-separator none", (2, 2)),
    "two kinds of list": ("a_id,b_id\n4|5,6 7\n", "--list-separator auto", (4, 4)),
    "times": ("20310405060708 ab\n20310405060709 ab\n", "--columns 1", (2, 1)),
    "dates": ("user_id,seen\n1,2-3-44\n1,2-4-44\n", "--columns user_id", (2, 1)),
    "a log": ("disk,block\n0,6\n1,6\n0,7\n1,6\n", "--table-column disk --id-column block", (4, 3)),
    "an unsure log": ("slot,value\n0,6\n1,6\n", "--columns slot,value", (4, 3)),
    "odd names": (
        'user_id,"a,b",-c,it\'s\n1,2,3,4\n',
        "--columns 'user_id,1,2,it'\"'\"'s'",
        (4, 4),
    ),
    "many columns": ("1,5,2,6,3,7,4,8\n", "--columns '*'", (8, 8)),
    "numbered": ("0,1,2\n40,60,80\n", "--no-header", (6, 6)),
    "libsvm": ("1 4:1 21:0.5\n0 4:1 22:1\n", "--format libsvm --columns '*'", (6, 5)),
    "libffm": ("1 0:4:1 1:5:1\n", "--format libffm", (2, 2)),
    "users": ("0 5\n1 5 6\n2 7\n", "--delimiter none --list-separator space", (7, 6)),
    "criteo": (CRITEO, "--format criteo", (52, 52)),
    "movielens": ("1::11::5::978300760\n", "--format movielens", (2, 2)),
    "labels in cells": ("item_ids\nN3-1 N4-0\nN3-0\n", "--no-drop-suffix", (3, 3)),
    "padding": ("item_ids\n0 0 5\n0 6 7\n", "--padding-id=NA", (6, 4)),
}


def choices_of(warning):
    return re.findall(r"(?:\. Give|, or) (--.*?) (?:to|if) ", warning)


def inspected(cli, path, flags=""):
    return cli.json("inspect", path, *shlex.split(flags))["trace"]


def counts(trace):
    return trace["lookups"], trace["distinct_rows"]


@pytest.mark.parametrize("kind", GUESSED)
def test_every_choice_can_be_pasted_and_ends_its_warning(cli, tmp_path, kind):
    text, wanted, expected = GUESSED[kind]
    (path := tmp_path / "trace").write_text(text)
    guessed, results = inspected(cli, path), {}
    for warning in guessed["warnings"]:
        choices = choices_of(warning)
        assert choices
        for flags in choices:
            results[flags] = trace = inspected(cli, path, flags)
            assert not any(set(choices) & set(choices_of(w)) for w in trace["warnings"])
            if f"{flags} to confirm" in warning:
                assert counts(trace) == counts(guessed)
    assert counts(results[wanted]) == expected


@pytest.mark.parametrize(
    "text",
    [
        "7\n8\n",
        "tags\ntag_1\ntag_2\ntag_3\n",
        "user_id,item_id,rating,timestamp\n1,2,5,978300760\n",
        'user_id,item_ids,tag_id,page_id\n1,4|5,"[1, 2]",3f-41\n',
        "step,table,id\n0,a,1\n",
        "step,table,id\n0,a,3f-41\n0,a,4e-x2\n",
        "ids\n4 5\n6\n",
        "user_id,tag_ids\n1,हिन्दी\n2,cafe\u0301s\n3,N/A\n",
        "user_id,item_ids\n1,a-1x|b-2x\n2,c-3x\n",
        "item_id:token\tgenres:token_seq\n1\t4 5\n",
    ],
)
def test_a_file_that_says_how_to_read_it_gets_no_warning(read, text):
    assert read(text, batch_size=None).reading.warnings == []


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1-20-31,50-61\n1-21-31,51-61\n", {"list_separator": "-"}, {"0": (6, 4), "1": (4, 3)}),
        ("7,10:15\n7,10:16\n", {"list_separator": ":"}, {"0": (2, 1), "1": (4, 3)}),
        ("seen\n4-1\n5-0\n", {"list_separator": "-"}, {"seen": (4, 4)}),
        ("0 5\n1 5 6\n2 7\n", {"list_separator": " "}, {"0": (7, 6)}),
        ("a_id\ntensor([4])\n[4]\n", {"list_separator": "none"}, {"a_id": (2, 2)}),
        ("4,5\n5,6\n", {"list_separator": ","}, {"0": (4, 3)}),
        ("1 2 3 978300760\n", {"delimiter": "none"}, {"0": (4, 4)}),
    ],
)
def test_a_flag_wins_over_a_guess(read, text, options, expected):
    assert counts_by_table(read(text, **options)) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ("(4, 5)", "(5,)", "()"),
        ("{4,5}", "{5}", "{}"),
        ("{a,b}", "{b}", "{}"),
        ("('a', 'b')", "('b',)", "()"),
        ("[[4], [5]]", "[[5], []]", "[[]]"),
        ("tensor([4, 5], device='cuda:0')", "tensor([5])", "tensor([], size=(0, 2))"),
        ("array([4, 5], dtype=int32)", "array([5.])", "array([], dtype=float64)"),
        ("[np.int64(4), np.int64(5)]", "[array([5])]", "[]"),
    ],
)
def test_any_brackets_make_a_list(tmp_path, cells):
    (path := tmp_path / "x.csv").write_text("a_id,b_id\n" + "".join(f'1,"{c}"\n' for c in cells))
    found = sim.inspect(path)
    assert (counts_by_table(found.trace)["b_id"], found.trace.reading.warnings) == ((3, 2), [])
    assert found.first_samples[0]["ids"]["b_id"] in ([4, 5], ["a", "b"])


@pytest.mark.parametrize("before", [300, 1024, 3000])
@pytest.mark.parametrize(
    ("usual", "late", "mark"),
    [
        ("red", "red blue", "space"),
        ("green", "red_blue", "_"),
        ("tag_1", "tag_1/tag_2", "/"),
        ("a1 b2", "c d4", "space"),
        ("喜剧", "动作、喜剧", "'、'"),
    ],
)
def test_lists_are_noticed_however_late_they_begin(read, monkeypatch, before, usual, late, mark):
    monkeypatch.setattr("sim.traces.formats.text.streaming.BATCH_CELLS", 2**14)
    [warning] = read("a_id,b_ids\n" + f"1,{usual}\n" * before + f"1,{late}\n").reading.warnings
    assert choices_of(warning)[0] == f"--list-separator {mark}"


@pytest.mark.parametrize("late", ["5:0.5|6:0.25", "tensor([5 6])"])
def test_weights_and_printed_arrays_may_begin_late(read, monkeypatch, late):
    monkeypatch.setattr("sim.traces.formats.text.streaming.BATCH_CELLS", 2**14)
    trace = read("a_id,b_ids\n" + "1,5\n" * 1500 + f"1,{late}\n" * 1500)
    assert (counts_by_table(trace)["b_ids"], trace.reading.warnings) == ((4500, 2), [])


@pytest.mark.parametrize("cell", ["[  0   1 ... 998 999]", "tensor([ 0,  1,  ..., 98, 99])"])
def test_an_array_that_printing_abridged_is_refused(read, cell):
    with pytest.raises(InputError, match=r"row 2, column 'b_ids'.*abridged"):
        read(f'a_id,b_ids\n1,[4]\n1,"{cell}"\n')


def test_a_list_separator_is_one_character(read):
    with pytest.raises(InputError, match="one character"):
        read("4|5\n", list_separator="pipe")


def test_brackets_may_belong_to_an_id(read):
    assert read("a_id,b_id\n1,x[1]|y\n1,x[1]\n").distinct_rows == 3
    assert read("a_id,b_id\n1,(no genres listed)\n").lookups == 2


def test_a_sample_stays_text(cli, tmp_path):
    cell = "\x1b[2J[red]<i>x</i>:smile:"
    (path := tmp_path / "x.csv").write_text(f"a_id,b_id\n1,{cell}\n")
    assert cli("inspect", path).count(r"\x1b[2J[red]<i>x</i>:smile:") == 2
    assert "\x1b" not in cli.out


def test_convert_gives_the_warning_and_the_prepared_trace_does_not(cli, tmp_path):
    (source := tmp_path / "trace.csv").write_text(DASHES)
    assert "--list-separator -" in cli("convert", source, "--out", tmp_path / "x.npz")
    assert "--list-separator -" in cli("simulate", source).partition("Trace")[0]
    assert inspected(cli, tmp_path / "x.npz")["warnings"] == []


def test_merged_steps_ask_for_their_step_time_until_it_is_given(tmp_path):
    steps = {"step": np.arange(40), "item_id": np.arange(40) % 4}
    sim.convert(steps, tmp_path / "x.npz", batch_size=2)
    for step_time, asks in ((None, True), ("5ms", False)):
        [run] = sim.simulate(tmp_path / "x.npz", step_time=step_time).runs
        assert any("--step-time" in warning for warning in run.warnings) == asks


def test_a_matrix_in_a_file_is_a_guess_and_one_that_is_passed_is_not(tmp_path):
    np.save(tmp_path / "x.npy", ids := np.arange(6).reshape(3, 2))
    assert choices_of(*sim.read_trace(tmp_path / "x.npy").reading.warnings) == ["--columns 0,1"]
    assert sim.read_trace(ids).reading.warnings == []


@pytest.mark.parametrize(
    ("rest", "guess"), [([0, 0, 0], 3), ([-1, -1], 3), ([0], 4), ([0, 9], 5), ([7, 7], 5)]
)
def test_indices_after_the_last_offset(cli, tmp_path, rest, guess):
    np.savez(path := tmp_path / "x.npz", indices=[4, 5, 8, *rest], offsets=[0, 2, 3])
    guessed = inspected(cli, path, "--num-tables 1")
    assert guessed["lookups"] == guess
    samples = {}
    for flags in choices_of(*guessed["warnings"]):
        trace = inspected(cli, path, f"--num-tables 1 {flags}")
        samples[flags] = trace["samples"], trace["warnings"]
    assert samples == {"--include-last-offset": (2, []), "--no-include-last-offset": (3, [])}


def test_padding_after_the_lengths_is_unused_and_anything_else_a_fault(tmp_path):
    np.savez(tmp_path / "x.npz", values=[4, 5, 8, 0, 0], lengths=[[2, 1]])
    assert sim.read_trace(tmp_path / "x.npz").lookups == 3
    np.savez(tmp_path / "x.npz", values=[4, 5, 8, 0, 6], lengths=[[2, 1]])
    with pytest.raises(InputError, match="cover 3 of 5"):
        sim.read_trace(tmp_path / "x.npz")


def test_a_guess_in_a_later_file_is_not_lost(tmp_path):
    for day, offsets in enumerate(([0, 2, 3], [0, 2])):
        np.savez(tmp_path / f"day_{day}.npz", indices=[4, 5, 8], offsets=offsets, keys=["a"])
    assert "closing entry" in sim.read_trace(tmp_path).reading.warnings[0]


def test_records_of_size_zero_are_skipped_as_by_libcachesim(tmp_path, monkeypatch):
    monkeypatch.setattr("sim.traces.formats.oracle_general._BATCH_RECORDS", 7)
    sizes = [0] * 9 + [3, 0, 1, 1] * 9
    path = tmp_path / "x.oracleGeneral"
    path.write_bytes(b"".join(struct.pack("<IQIq", 0, n + 1, s, -1) for n, s in enumerate(sizes)))
    reader = libcachesim.TraceReader(str(path), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
    theirs = [next(reader).obj_id for _ in range(27)]
    trace = sim.read_trace(path)
    assert (trace.keys[trace.rows].tolist(), trace.reading.warnings) == (theirs, [])
    [warning] = sim.read_trace(path.rename(tmp_path / "x.bin")).reading.warnings
    assert choices_of(warning) == ["--format oracle-general"]


@pytest.mark.parametrize("dtype", [">i8", "<i8", ">i4", "<i4"])
@pytest.mark.parametrize("name", ["it's.trace", "ids.bin"])
def test_bare_integers_are_refused_with_the_line_that_converts_them(
    tmp_path, monkeypatch, dtype, name
):
    monkeypatch.chdir(tmp_path)
    np.array([900, 17, 900, 70_000], dtype).tofile(name)
    with pytest.raises(InputError) as refusal:
        sim.read_trace(name)
    eval(re.search(r"numpy\.save.*", str(refusal.value))[0], {"numpy": np})
    trace = sim.read_trace("trace.npy")
    assert trace.keys[trace.rows].tolist() == [900, 17, 70_000]


def test_a_name_need_not_be_utf_8(cli, tmp_path):
    (plain := tmp_path / "plain").mkdir()
    pq.write_table(pa.table({"a_id": [5, 9, 5]}), plain / "x.parquet")
    with pa.output_stream(plain / "x.csv.zst") as stream:
        stream.write(b"a_id\n5\n9\n5\n")
    with TraceRecorder(plain / "recorded") as recorder:
        recorder.record({"a_id": [5, 9, 5]})
    odd = plain.rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert [counts(inspected(cli, path)) for path in odd.iterdir()] == [(3, 2)] * 3
    sim.generate(odd / "made.parquet", table_rows=9, steps=1, batch_size=4)
    assert sim.read_trace(odd / "made.parquet").lookups == 4


def test_generate_refuses_a_step_that_could_not_be_read(tmp_path):
    with pytest.raises(InputError, match="at most 2,147,483,648 lookups"):
        sim.generate(tmp_path / "x.parquet", table_rows=9, batch_size=2**30, pooling=4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "raw", "ids"),
    [
        (COUNTED, "1 9", {"0": [1, 9]}),
        (
            'Orders\nuser_id,tags,price\n1,a,2\n\n,,\n7.0,"b|c d",3\n',
            '7.0,"b|c d",3',
            {"user_id": [7], "tags": ["b", "c d"]},
        ),
        (
            "user_id,seen\n1,N1-0\nNA,N3-1 N4-0\n",
            "NA,N3-1 N4-0",
            {"user_id": [], "seen": ["N3", "N4"]},
        ),
        ("# made\n1 4:1 5:1\n0 6:0.5 7:1\n", "0 6:0.5 7:1", {"index": [6, 7]}),
        ("step,table,id\n0,a,1\n0,b,x\n", "0,b,x", {"a": [], "b": ["x"]}),
        ('{"a_id": 1}\n\n{"a_id": "é"}\n', '{"a_id": "é"}', {"a_id": ["é"]}),
    ],
)
def test_inspect_shows_the_first_samples(cli, tmp_path, text, raw, ids):
    (path := tmp_path / "trace").write_text(text, "utf-8")
    second = inspected(cli, path)["first_samples"][1]
    assert (second["raw"], second["ids"]) == (raw, ids)
    name = list(ids)[-1]
    assert re.search(f"Sample 2 {re.escape(raw)} looks up .*{name}: ", cli("inspect", path))


def test_typed_samples_are_shown_with_the_columns_that_were_left_out():
    found = sim.inspect({"item_id": [list(range(30)), [4]], "price": [0.5, 1.5]})
    first, second = found.first_samples
    assert (len(first["ids"]["item_id"]), first["lookups"]) == (12, {"item_id": 30})
    assert second["raw"] == "item_id: 4; price: 1.5"


def test_a_recording_shows_its_first_steps(cli, tmp_path):
    with TraceRecorder(tmp_path) as recorder:
        for step in range(4):
            recorder.record({"a_id": [step, 9, -1]})
    shown = [sample["ids"] for sample in inspected(cli, tmp_path)["first_samples"]]
    assert shown == [{"a_id": [step, 9]} for step in range(3)]
    assert re.search(r"Step 2 .*a_id: 1, 9, -1 looks up a_id: \[1, 9\]", cli("inspect", tmp_path))


def test_flags_are_never_wrapped(capsys):
    flags = f"--table-column 'a b' --id-column {'long_' * 30}"
    for words in range(12, 20):
        print_outline(Outline("Read.", warnings=[f"{'word ' * words}Give {flags} if so."]))
        assert flags in capsys.readouterr().out

"""Text as people really save it."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pytest

import sim
from ssdcache import InputError
from tests.support.traces import contents, keys_by_step

CLEAN = (
    "user_id,item_id,country\n7,a1,United Kingdom\n8,,France\n7,b2,France\n,a1,EIRE\n9,A1,France\n"
)
BODY = CLEAN.partition("\n")[2]


def each_line(change):
    return "".join(change(at, line) + "\n" for at, line in enumerate(CLEAN.splitlines()))


def test_the_clean_file(read):
    trace = read(CLEAN)
    assert keys_by_step(trace) == [[7, 8, 10, 13, 14], [7, 11, 10, 14, 15], [9, 12, 14]]
    assert [(t.name, t.height, t.numeric) for t in trace.tables] == [
        ("user_id", 10, True),
        ("item_id", 3, False),
        ("country", 3, False),
    ]


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "double colons": CLEAN.replace(",", "::"),
    "spaces": CLEAN.replace(" ", "_").replace(",", " "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "upper-case header": "USER_ID,Item_ID,COUNTRY\n" + BODY,
    "empty rows": "\n" + CLEAN.replace("France\n", "France\n\n,,\n  \n"),
    "title": "Orders for 2011\n\n" + CLEAN,
    "padded title": "Orders for 2011,,\n,,\n" + CLEAN,
    "title with a comma": "Orders, 2011\nBy the shop\n" + CLEAN,
    "quotes": each_line(lambda _, line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "spaces around cells": CLEAN.replace(",", " , "),
    "floats from pandas": CLEAN.replace("7,a1", "7.0,a1").replace("9,", "9.00,"),
    "NA": CLEAN.replace("8,,", "8,NA,").replace("\n,a1", "\nNaN,a1"),
    "pandas index": each_line(lambda at, line: f"{at - 1 if at else ''},{line}"),
    "header one short": each_line(lambda at, line: f"{at},{line}" if at else line),
    "trailing separators": each_line(lambda _, line: line + ","),
    "trailing separators in rows": each_line(lambda at, line: line + "," * bool(at)),
    "no header": BODY,
    "no header, below a padded title": "Orders for 2011,,\n" + BODY,
    "Hive's separator": CLEAN.replace(",", "\x01"),
    "joined files": CLEAN.replace("7,b2", "user_id,item_id,country\n7,b2"),
    "joined, in another case": CLEAN.replace("7,b2", "\ufeffUser_ID, Item_ID, Country\n7,b2"),
    "comments": CLEAN.replace("7,b2", "# day two\n# one, two, three\n7,b2"),
    "full-width commas": CLEAN.replace(",", "\uff0c"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAME)
def test_another_form_gives_the_same_trace(read, form):
    expected = contents(read(CLEAN))
    assert contents(read(SAME[form])) == expected
    if not form.startswith("no header"):
        assert contents(read(SAME[form], columns="user_id,item_id,country")) == expected


def test_a_zip_and_other_encodings(read, tmp_path):
    expected = contents(read(CLEAN))
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("trace.csv", CLEAN)
    assert contents(sim.read_trace(tmp_path / "in.zip", batch_size=2)) == expected
    for encoding in ("utf-16", "cp1252"):
        saved = CLEAN.replace("EIRE", "Éire").encode(encoding)
        assert contents(read(saved, encoding=encoding)) == expected
        with pytest.raises(InputError, match="--encoding"):
            read(saved)


def test_ids_that_a_float_would_merge_stay_distinct(read):
    ids = [
        "85123A",
        "85123a",
        "12e45678",
        "12e45679",
        2**63 + 1,
        2**63 + 2,
        2**64 - 1,
        -1,
        -(2**63),
        2**70,
        2**70 + 1,
        "007",
        7,
    ]
    assert read("item_id\n" + "\n".join(map(str, ids * 2))).distinct_rows == len(ids)


def test_heights_fold_integers_of_any_size(read):
    ids = [7, -7, 2**31 + 7, 2**63 + 1, -(2**70), 2**63 - 1]
    trace = read("\n".join(map(str, ids)), table_rows=1009, batch_size=1)
    assert keys_by_step(trace) == [[value % 1009] for value in ids]


def test_huge_tables_take_little_memory(read):
    trace = read(f"a_id,b_id\n7,7\n{2**31 + 7},{2**31 + 7}\n", table_rows="3000000000,3000000000")
    assert keys_by_step(trace) == [[7, 2**31 + 7, 3 * 10**9 + 7, 3 * 10**9 + 2**31 + 7]]
    assert sim.simulate(trace).runs[0].totals.unique_misses == 4


def test_a_column_that_turns_to_text_late_is_read_whole(read):
    trace = read(
        "code\n" + "".join(f"{n % 1000}\n" for n in range(200_000)) + "POST\n", batch_size=1024
    )
    assert (trace.lookups, trace.distinct_rows, trace.tables[0].numeric) == (200_001, 1001, False)


@pytest.mark.parametrize(
    ("delimiter", "spelling"),
    [
        (",", "{}|{}|{}"),
        (",", "{}^{}^{}"),
        (",", '"{},{},{}"'),
        (",", "{} {} {}"),
        (",", '"[{}, {}, {}]"'),
        ("\t", "{},{},{}"),
        (",", "[{} {} {}]"),
        (",", "\"['{}', '{}', '{}']\""),
    ],
)
def test_lists_in_cells(read, delimiter, spelling):
    cells = ["history", spelling.format(1, 2, 2), "5", "[]", spelling.format(3, 1, 4)]
    trace = read(
        "".join(
            f"{'user_id' if at == 0 else 0}{delimiter}{cell}\n" for at, cell in enumerate(cells)
        )
    )
    assert keys_by_step(trace) == [[0, 2, 3, 6], [0, 4, 2, 5]] and trace.lookups == 4 + 7


def test_one_column_of_lists(read):
    assert keys_by_step(read("items\n1 2 3\n4 5 6\n7 8 9\n")) == [[1, 2, 3, 4, 5, 6], [7, 8, 9]]
    assert keys_by_step(read("items\n1|2\n4|5\n")) == [[1, 2, 4, 5]]


def test_spaces_after_bare_ids_make_no_second_table(read):
    assert [table.lookups for table in read("1 \n2 \n3 \n").tables] == [3]


@pytest.mark.parametrize(("rows", "heights"), [(20, None), (3, None), (20, 100)])
def test_a_row_of_totals_is_called_out(read, rows, heights):
    text = "user_id,clicks\n" + "7,1\n" * rows + "Total,20\n"
    assert "row of totals" in read(text, columns="user_id", table_rows=heights).reading.warnings[0]


@pytest.mark.parametrize(
    "cells", ["# 1,# 2,# 3", "big mug,# 1 mug,tea pot", "#a,b,c", "a,ITEM_ID,b"], ids=str
)
def test_what_may_be_an_id_is_no_comment_or_header(read, cells):
    text = "item_id,tag_id\n" + "".join(f"{cell},TAG_ID\n" for cell in cells.split(","))
    assert read(text, header=True).samples == 3


def test_after_a_column_of_text_only_a_short_row_is_a_comment(read):
    text = "title,user_id,item_id\n" + "mug,1,2\n" * 300 + "# day two\n" + "# 1 hit,3,7\n" * 10
    assert read(text, columns="user_id,item_id").samples == 310


def test_a_list_whose_end_was_abridged_is_refused(read):
    with pytest.raises(InputError, match="abridged"):
        read('user_id,item_ids\n1,"[4, 5]"\n2,"[1, 2, 3, ...]"\n')


def test_padding(read):
    text = "user_id,item_ids\n1,0 0 0 5\n2,0 0 6 7\n"
    assert "--padding-id=0" in read(text).reading.warnings[0]
    trace = read(text, padding_id=0)
    assert (trace.lookups, trace.skipped_lookups, trace.reading.warnings) == (5, 5, [])


def test_recbole_types_are_honoured(read):
    trace = read(
        "item_id:token\tgenres:token_seq\tyear:float\n1\tWar Drama\t1999\n2|3\tDrama\t2001\n",
        "ml.item",
    )
    assert [(t.name, t.lookups, t.distinct_rows) for t in trace.tables] == [
        ("item_id", 2, 2),
        ("genres", 3, 2),
    ]


def test_columns_that_are_not_ids_are_left_out_and_shown(read):
    header = "Id,Label,userId,rating,timestamp,when,UnitPrice,x,I1,C1\n"
    trace = read(
        header
        + "".join(
            f"{n},1,{n % 2},4,17000000{n},2011-01-0{n},3,0.{n}5,{n},ab\n" for n in range(1, 6)
        )
    )
    assert [table.name for table in trace.tables] == ["userId", "C1"]
    assert list(trace.reading.left_out.values()) == [
        "row numbers",
        "labels",
        "ratings",
        "times",
        "times",
        *["dense features"] * 3,
    ]


def criteo_rows():
    random = np.random.default_rng(0)
    rows = [
        ["1", *["5"] * 13, *(f"{value:08x}" for value in random.integers(0, 2**32, 26))]
        for _ in range(6)
    ]
    rows[0][1], rows[1][-3:], rows[2][20] = "", ["", "", ""], ""
    return rows


def test_criteo_in_all_its_forms(read):
    rows = criteo_rows()
    header = ["Id", "Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    traces = [
        read("\n".join("\t".join(row) for row in rows), "day_0"),
        read("\n".join("\t".join(row[1:]) for row in rows), "test.txt"),
        read("\n".join("\t".join(row).rstrip("\t") for row in rows), "day_1"),
        read("# Day 2\n" + "\n".join(",".join(f'"{c}"' for c in row) + "," for row in rows)),
        read(
            "\r\n".join(
                ",".join(row) for row in [header, *([str(n), *row] for n, row in enumerate(rows))]
            ),
            "train.txt",
        ),
    ]
    for trace in traces:
        assert [table.name for table in trace.tables] == header[15:] and trace.lookups == 6 * 26 - 4
        assert contents(trace) == contents(traces[0])


def test_the_mlperf_model_reads_criteo_as_torchrec_does(read):
    rows = criteo_rows()
    trace = read(
        "\n".join("\t".join(row) for row in rows), "day_0", model="mlperf-dlrm-v2", batch_size=1
    )
    assert (trace.lookups, trace.declared_rows, trace.tables[0].dim) == (6 * 214, 204_184_588, 128)
    assert [step[0] for step in keys_by_step(trace)] == [
        int(row[14], 16) % 40_000_000 for row in rows
    ]
    assert keys_by_step(trace)[1][-1] == 204_184_588 - 36
    assert "synthetic" in str(trace.reading.notes) and not trace.reading.warnings


@pytest.mark.parametrize("delimiter", ["::", "\t"])
def test_movielens(read, delimiter):
    trace = read(
        "1::1193::5::978300760\n1::661::3::978300109\n".replace("::", delimiter),
        "ratings.dat",
        order_by="timestamp",
    )
    assert keys_by_step(trace) == [[1, 663, 1195]]


@pytest.mark.parametrize(
    "times",
    [
        "30 4 100",
        "2.5 2.25 10",
        "2011-02-01 2011-01-30T10:00:00 2011-10-01",
        "2/1/2011 1/30/2011 10/1/2011",
        "01.02.2011 30.01.2011 01.10.2011",
    ],
)
def test_order_by(read, times):
    text = "item_id,ts\n" + "".join(f"{n},{time}\n" for n, time in enumerate(times.split()))
    assert keys_by_step(read(text, order_by="ts", batch_size=1)) == [[1], [0], [2]]


def test_ambiguous_dates_need_their_format(read):
    text = "item_id,day\n0,01/02/2024\n1,02/01/2024\n"
    with pytest.raises(InputError, match="--date-format"):
        read(text, order_by="day")
    assert keys_by_step(read(text, order_by="day", date_format="%d/%m/%Y")) == [[1, 0]]


def test_a_long_log_equals_its_wide_form_in_any_order(read):
    lines = ["0,1,5", "0,0,3", "0,0,4", "1,1,5", "3,0,3", "3,1,9"]
    for order in (lines, lines[::-1][:3] + lines[:3]):
        assert keys_by_step(read("\n".join(["step,table,id", *order]), batch_size=None)) == [
            [3, 4, 10],
            [10],
            [3, 14],
        ]
    named = read(
        "Step,Table,ID\n0,user,1\n0,item,x\n1,user,12\n", batch_size=None, table_rows="10,1"
    )
    assert keys_by_step(named) == [[1, 10], [2]] and named.samples is None


def test_json_lines(read):
    lines = [
        '{"u_id": 1, "events": [{"aid": 5}, {"aid": null}, {"aid": 6}]}',
        "",
        '{"events": [], "u_id": 1.0}',
        '{"u_id": 9223372036854775809, "late": ["x"]}',
        '{"u_id": 9223372036854775810, "events": null}',
    ]
    trace = read("\n".join(lines), "trace.jsonl")
    assert [(t.name, t.lookups, t.distinct_rows) for t in trace.tables] == [
        ("u_id", 4, 3),
        ("events.aid", 2, 2),
        ("late", 1, 1),
    ]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("", {}, "empty"),
        ("user_id\n", {}, "no lookups"),
        (CLEAN, {"columns": "shop"}, "no column 'shop'; the columns are user_id, item_id, country"),
        (CLEAN.replace("9,", "9.5,"), {}, "row 5, column 'user_id': '9.5' is fractional"),
        ("user_id\n1.23457E+11\n", {}, "scientific"),
        ('user_id\n"17,850"\n"1,234"\n5\n', {}, "--list-separator"),
        (CLEAN + "3,b", {}, "row 6 has fewer than 3 fields"),
        (CLEAN + "3,b,c,d\n", {}, "line 7 has more than the 3 fields"),
        (CLEAN + '3,b,"c\n4,b,c\n', {}, "quote"),
        (gzip.compress(CLEAN.encode() * 5000, mtime=0)[:-20], {}, "cut short"),
        ("alice,apple\nbob,pear\n", {}, "--header or --no-header"),
        ("x" * (2**24 + 9), {}, "longer than"),
        (CLEAN.replace("EIRE", "EIRE\0"), {}, "line 5 has a zero byte"),
        (bytes(range(256)), {}, "--format"),
        ('{"a": 1}\n{"a": ', {}, "Malformed JSON"),
        ('{"a": ' + "[" * 100 + "1" + "]" * 100 + "}", {}, "nested"),
        ('{"a": ' + "[" * 100_000 + "1" + "]" * 100_000 + "}", {}, "nested"),
        (CLEAN, {"table_rows": "5,5"}, "2 heights for 3 tables"),
        ("step,table,id\n0,user,1\n0,User,2\n", {}, "look like one"),
        ("step,item_id\n0,1\n#REF!,2\n1,2\n", {}, "step 1 is not one"),
        ("user  item\n1     2\n100   3\n", {}, "lined up"),
        ("rating,label\n1,0\n", {}, "--columns"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_text_is_refused_with_the_file_and_the_cause(read, content, options, words):
    with pytest.raises(InputError) as refusal:
        read(content, **options)
    assert "trace.csv" in str(refusal.value) and words in str(refusal.value)


def test_the_public_data(public_data):
    days = sim.read_trace(
        public_data / "online-retail/by-day", columns="CustomerID,StockCode,Country"
    )
    visits = sim.read_trace(public_data / "otto/train.jsonl", columns="events.aid")
    assert [(t.samples, t.lookups, t.distinct_rows) for t in (days, visits)] == [
        (7419, 19_967, 2134),
        (20, 862, 510),
    ]


@pytest.mark.exhaustive
def test_too_many_columns_are_refused_before_any_is_parsed(tmp_path, monkeypatch):
    names = [f"c{at}_id" for at in range(70_000)]
    (tmp_path / "wide.csv").write_text(",".join(names) + "\n" + ",".join("7" * len(names)) + "\n")
    monkeypatch.delattr("sim.traces.formats.text.streaming.connect")
    with pytest.raises(InputError, match="at most 65,535 tables"):
        sim.read_trace(tmp_path / "wide.csv")


@pytest.mark.parametrize(("header", "lookups"), [("false", 3), (np.False_, 3), (" True", 2)])
def test_a_switch_means_what_its_word_says(read, header, lookups):
    assert read("7\n8\n9\n", header=header).lookups == lookups


@pytest.mark.parametrize("value", ["nope", "", 0, 1, [False]])
@pytest.mark.parametrize("name", ["header", "drop_suffix", "details"])
def test_a_switch_refuses_all_else(name, value):
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')} .*choose from true, false"):
        sim.simulate(np.arange(9), **{name: value})


@pytest.mark.parametrize("row", ['"5,7', '5,"7'])
def test_an_unclosed_quote_does_not_swallow_the_rest(read, row):
    lines = [f"{number},{number}" for number in range(300)]
    with pytest.raises(InputError, match=r"(?=.*quote).*data row 30[01]"):
        read("\n".join(["user_id,item_id", *lines, row, *lines]))

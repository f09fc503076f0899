"""IDs with more attached, and lines that are any number of words."""

import numpy as np
import pytest

import sim
from sim.traces.formats.text.words import MISSING_WORDS
from ssdcache import InputError
from tests.support.traces import contents, counts_by_table, keys_by_step

LIBSVM = "1 4:1 21:0.5\n-1 4:0.75 22:1\n+1 5:1 21:3\n"


@pytest.mark.parametrize(
    "text",
    [
        LIBSVM,
        LIBSVM.replace(" ", "\t"),
        LIBSVM.replace(" 4:1", " qid:1 4:1").replace(" ", ","),
        LIBSVM.replace("\n", " \r\n\r\n"),
        LIBSVM.replace("\n", " # docid = 9:9\n"),
        "# Made by dump_svmlight_file\n" + LIBSVM,
        "Clicks of one day\n" + LIBSVM,
        "3 23 2\n" + LIBSVM,
        "2 qid:7 4:1 21:0.5\n0 qid:7 4:7e-05 22:1\n1 qid:8 5:1 21:3\n",
        "3,8 4:1 21:0.5\n3 4:1 22:1\n 5:1 21:1\n",
        "4:1 21:1\n4:1 22:1\n5:1 21:1",
    ],
)
def test_libsvm_gives_its_indices_alone(read, text):
    trace = read(text, batch_size=1)
    assert keys_by_step(trace) == [[4, 21], [4, 22], [5, 21]]
    assert "Give --format libsvm to" in trace.reading.warnings[0]
    named = read(text, batch_size=1, format="libsvm")
    assert (contents(named), named.reading.warnings) == (contents(trace), [])


def test_libffm_has_a_table_for_each_field(read):
    trace = read("1 0:4:0.3 10:21:1 2:9:1\n0 0:4:0.6 10:22:1 10:21:1\n0\n")
    assert list(counts_by_table(trace).items()) == [("0", (2, 1)), ("2", (1, 1)), ("10", (3, 2))]
    assert (trace.samples, trace.reading.left_out) == (3, {"label": "labels"})


def test_slots_are_columns(read):
    text = (
        "show:1 click:0 dense_feature:0.0 dense_feature:0.5 D2:0.25 1:900 tags:a7,b8\n"
        "show:1 click:1 dense_feature:0.1 dense_feature:0.0 D2:0.75 1:900 1:901 tags:a7\n"
    )
    assert counts_by_table(read(text)) == {"1": (3, 2), "tags": (3, 2)}
    assert counts_by_table(read(text, columns="1")) == {"1": (3, 2)}


def test_numbered_slots_are_told_from_libsvm_with_a_warning(read):
    text = "1 1:900 2:55\n0 1:901 2:55\n0 1:900 2:56\n"
    guessed = read(text)
    assert counts_by_table(guessed) == {"1": (3, 2), "2": (3, 2)}
    assert "--format libsvm" in guessed.reading.warnings[0]
    assert read(text, format="slots").reading.warnings == []
    assert counts_by_table(read(text, format="libsvm")) == {"index": (6, 2)}


@pytest.mark.parametrize("separator", [" ", ","])
def test_a_key_that_repeats_in_a_line_is_a_slot(read, separator):
    trace = read("1 0:8 0:0 0:1 1:1 1:0\n0 0:9 0:0 1:0\n".replace(" ", separator))
    assert counts_by_table(trace) == {"0": (5, 4), "1": (3, 2)}


def test_an_index_of_zero_in_a_one_hot_field_is_no_padding(read):
    trace = read("1 0:0:0.5 1:7:1\n0 1:8:1\n0 0:0:0.25 1:7:1\n", batch_size=1, format="libffm")
    assert (keys_by_step(trace), trace.reading.warnings) == ([[0, 8], [9], [0, 8]], [])


def test_a_field_that_appears_late_is_not_lost(tmp_path, monkeypatch):
    monkeypatch.setattr("sim.traces.formats.text.words._PIECE_CHARACTERS", 500)
    monkeypatch.setattr("sim.traces.formats.sheet.BATCH_CELLS", 100)
    (tmp_path / "part-0").write_text("".join(f"0 0:{n % 7}:1 1:{n}:1\n" for n in range(300)))
    (tmp_path / "part-1").write_text("1 0:3:1 5:8:1\n")
    trace = sim.read_trace(tmp_path)
    assert counts_by_table(trace) == {"0": (301, 7), "1": (300, 300), "5": (1, 1)}


def test_a_faulty_word_is_pointed_out(read):
    with pytest.raises(InputError, match="data row 31 has the word '22'"):
        read(LIBSVM * 10 + "1 4:1 22\n")


def test_a_user_before_weighted_items_is_a_table(read):
    trace = read("".join(f"{user} 7:0.5 {user % 2}:2.5\n" for user in range(6)))
    assert list(counts_by_table(trace).values()) == [(6, 6), (12, 3)]


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        (["8:0.5,9:1.5", "8:2"], [[8, 9], [8]]),
        (["8:1e-05|9:2", "8:0.1"], [[8, 9], [8]]),
        (["['8:1', '9:0']", "[]", "8:1"], [[8, 9], [], [8]]),
        (["8:0.5", "9:0.5", "8:0.25"], [[8], [9], [8]]),
        (["", "N8-1 N9-0", "N9-1 N-8-0"], [[], [0, 1], [1, 2]]),
    ],
)
def test_weights_and_labels_in_cells_are_dropped(read, cells, keys):
    text = "label\ttags\n" + "".join(f"0\t{cell}\n" for cell in cells)
    trace = read(text, batch_size=1)
    assert keys_by_step(trace) == keys
    assert any("in 'tags' read as" in note for note in trace.reading.notes)


@pytest.mark.parametrize(
    "cells", ["item:1 item:2 item:3", "a-1 a-0 a-2", "ab-1 cd-1 ef-1", "shop:31 user:47 shop:58"]
)
def test_ids_with_colons_or_dashes_of_their_own_stay_whole(read, cells):
    trace = read("key\n" + cells.replace(" ", "\n"))
    assert (trace.distinct_rows, trace.reading.warnings) == (3, [])


def test_a_doubtful_suffix_is_settled_by_its_flag(read):
    text = "item_ids\n8:1700|9:1800\n8:1900|9:2000\n"
    guessed = read(text)
    assert guessed.distinct_rows == 4 and "--drop-suffix" in guessed.reading.warnings[0]
    for drop, rows in ((True, 2), (False, 4)):
        trace = read(text, drop_suffix=drop)
        assert (trace.distinct_rows, trace.reading.warnings) == (rows, [])
    assert "not used" in read("key\n1\n", drop_suffix=True).reading.warnings[0]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_table_with_long_weighted_lists_is_still_a_table(read, separator):
    tags = " ".join(f"{tag}:0.5" for tag in range(40))
    trace = read("".join(separator.join([user, "9", tags]) + "\n" for user in "757"))
    assert counts_by_table(trace) == {"0": (3, 2), "1": (3, 1), "2": (120, 40)}


def test_a_label_before_a_list_of_ids_gets_a_warning(read):
    text = "1 30 31\n0 31\n1 32 30 33\n"
    assert "--columns items" in read(text).reading.warnings[0]
    assert counts_by_table(read(text, format="user-items", columns="items")) == {"items": (6, 4)}


@pytest.mark.parametrize(
    "line", ["{} 31 10:15:00", "{},31,2031-01-02 10:15,2031-01-02 10:20", "{},31,1/2/2031 10:15"]
)
def test_times_of_day_are_no_keyed_words(read, line):
    trace = read("\n".join(map(line.format, (7, 8))))
    assert counts_by_table(trace) == {"0": (2, 2), "1": (2, 1)}


BASKETS = [list(range(user % 5, user % 5 + user % 4)) for user in range(12)]


@pytest.mark.parametrize(
    ("separator", "end", "top"),
    [(" ", "\n", ""), (" ", " \r\n", ""), ("\t", "\n", ""), (",", "\n", ""), (" ", "\n", "a b\n")],
)
def test_a_user_and_then_their_items(read, separator, end, top):
    lines = (separator.join(map(str, [2 * user, *items])) for user, items in enumerate(BASKETS))
    trace = read(top + end.join(lines))
    expected = sim.read_trace({"user_id": np.arange(12) * 2, "item_id": BASKETS}, batch_size=2)
    assert contents(trace) == contents(expected) and "user-items" in trace.reading.warnings[0]


def test_a_user_may_have_very_many_items(read):
    trace = read("0 5\n1 " + " ".join(map(str, range(300_000))) + "\n2 7 7\n")
    assert counts_by_table(trace) == {"user": (3, 3), "items": (300_003, 300_000)}


def test_users_with_a_prefix_of_their_own_need_not_count_up(read):
    assert counts_by_table(read("u9 i1 i2\nu3 i2\nu9 i3\n")) == {"user": (3, 2), "items": (4, 3)}


def test_lines_that_might_begin_with_users_get_a_warning(read):
    text = "".join(f"{user * 5 % 12} 3 {'4 ' * (user % 3)}\n" for user in range(12))
    guessed = read(text)
    assert len(guessed.tables) == 1 and "--format user-items" in guessed.reading.warnings[0]
    assert counts_by_table(read(text, format="user-items")) == {"user": (12, 12), "items": (24, 2)}
    assert read(text, delimiter="none").reading.warnings == []


@pytest.mark.parametrize("text", ["6\t1\t2\n7\t6\n1\t2\n6\t8\n", "6\t1\n7\t6\t2\n1\t2\t6\n"])
def test_uneven_rows_get_the_flags_that_read_them(read, text):
    with pytest.raises(InputError, match="--delimiter none --list-separator tab"):
        read(text)
    assert read(text, delimiter="none", list_separator="tab").lookups == len(text.split())


@pytest.mark.parametrize("missing", MISSING_WORDS)
def test_missing_values_do_not_hide_weights(read, missing):
    cells = (f"{n % 7}:0.{n}1" if n % 3 else missing for n in range(60))
    trace = read("user_id,item_ids\n" + "".join(f"1,{cell}\n" for cell in cells))
    assert counts_by_table(trace)["item_ids"] == (40, 7)


@pytest.mark.parametrize("missing", MISSING_WORDS)
def test_a_missing_value_in_the_first_row_is_no_header(read, missing):
    assert read(f"{missing}\n" + "3\n4\n" * 30).samples == 61

"""Raw Criteo, whose full rows pyarrow splits, against the same cells given as columns."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sim
from sim.traces.prepare.ids import IdParser
from ssdcache import InputError
from tests.support.traces import contents

ROWS = [
    ["1", *["5"] * 13, *(f"ab{n * at % 11:06x}" * ((n + at) % 7 > 0) for at in range(26))]
    for n in range(250)
]
LINES = ["\t".join(row) for row in ROWS]
LATE = 220  # after the lines from which the format is recognised


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("sim.traces.formats.text.data_sets._PIECE_BYTES", 5000)


@pytest.fixture(scope="module")
def expected():
    columns = {f"C{at}": np.array([row[13 + at] for row in ROWS]) for at in range(1, 27)}
    return contents(sim.read_trace(columns, columns=list(columns), batch_size=7))


def with_late(line):
    return "\n".join([*LINES[:LATE], line, *LINES[LATE + 1 :]])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\n\r\n"])
def test_full_rows_need_no_other_reader(read, expected, monkeypatch, end):
    monkeypatch.setattr("sim.traces.formats.text.streaming.connect", None)
    trace = read(end.join(LINES), batch_size=7)
    assert "raw Criteo" in trace.reading.notes and contents(trace) == expected


@pytest.mark.parametrize(
    "line",
    [
        LINES[LATE].rstrip("\t"),
        "\t".join(f'"{cell}"' for cell in ROWS[LATE]),
        LINES[LATE].replace("5", '"5\t5"', 1),
        LINES[LATE].replace("5", "é", 1),
        *(f"{empty}\n{LINES[LATE]}" for empty in (" ", "\t" * 7, "\t" * 39)),
    ],
    ids=["stripped", "quoted", "quoted tab", "accent", "space", "some tabs", "all tabs"],
)
def test_a_late_odd_row_loses_and_repeats_none(read, expected, line):
    assert line != LINES[LATE] and contents(read(with_late(line), batch_size=7)) == expected


def test_a_piece_never_ends_within_a_line(read, expected, monkeypatch):
    monkeypatch.setattr("sim.traces.formats.text.data_sets._PIECE_BYTES", len(LINES[0]) - 5)
    monkeypatch.setattr("sim.traces.formats.text.data_sets.MAX_LINE_BYTES", 2)
    assert contents(read("\r".join(LINES), batch_size=7)) == expected


@pytest.mark.parametrize("delimiter", ";§→")
def test_it_may_have_another_delimiter(read, expected, delimiter):
    trace = read("\n".join(LINES).replace("\t", delimiter), delimiter=delimiter, batch_size=7)
    assert "raw Criteo" in trace.reading.notes and contents(trace) == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("1\t5", "data row 221 has fewer than 14 fields"),
        (LINES[0] + "\ta\tb", "line 221 has more than the 40 fields"),
        (LINES[0][:-8] + '"ab', "quote"),
    ],
    ids=["short", "long", "unclosed"],
)
def test_its_errors_count_rows_across_pieces(read, line, words):
    with pytest.raises(InputError, match=words):
        read(with_late(line))


@given(st.lists(st.text("0019azZ_/:`{", min_size=8, max_size=8) | st.just("ééé0a"), min_size=1))
def test_cells_of_eight_bytes_give_the_ids_that_the_long_way_does(cells):
    cells = [*cells, "00000000", "12345678", "0000000a", "a0000000"]
    plain, padded = (
        IdParser("c", separator="").parse(np.array(each)).ids.tolist()
        for each in (cells, [f" {cell}" for cell in cells])
    )
    assert plain == padded
    assert [each >= 0 for each in plain] == [bool(re.fullmatch(r"[1-9]\d+", c)) for c in cells]

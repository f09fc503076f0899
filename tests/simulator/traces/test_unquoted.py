"""The splitter of text without quotes, against plain Python and DuckDB."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sim.traces.formats.text.unquoted import read_unquoted
from ssdcache import InputError
from tests.support.traces import contents

FIELDS = range(2, 6)
cells = st.text("a1é ", max_size=3) | st.text("0123456789abcdef", min_size=60, max_size=140)
lines = st.lists(cells, min_size=2, max_size=5).map("\t".join) | st.sampled_from(
    ["", " ", "\t" * 7]
)


def split(path, positions=(0, 1, 2, 3, 4)):
    batches = read_unquoted(path, None, "\t", FIELDS, list(positions))
    return [
        list(row)
        for batch in batches
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
    ]


@given(
    st.lists(lines, max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.integers(1, 300),
    st.lists(st.integers(0, 4), min_size=1, unique=True),
)
def test_it_splits_as_python_does(tmp_path_factory, rows, end, ends_last, piece, positions):
    path = tmp_path_factory.getbasetemp() / "unquoted.tsv"
    path.write_bytes((end.join(rows) + end * ends_last).encode())
    padded = [row.split("\t") + [""] * 5 for row in rows if row.strip()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sim.traces.formats.text.unquoted._PIECE_CHARACTERS", piece)
        assert split(path, positions) == [[row[at] for at in positions] for row in padded]


def test_it_reads_criteo_as_duckdb_does(read, monkeypatch):
    monkeypatch.setattr("sim.traces.formats.text.unquoted._PIECE_CHARACTERS", 1000)
    rows = (
        ["1", *["5"] * 13, *(f"ab{n * at % 11:06x}" * ((n + at) % 7 > 0) for at in range(26))]
        for n in range(50)
    )
    text = "\r\n\r\n".join(map("\t".join, rows))
    own, duck = read(text), read(text, format="csv", columns=list(range(14, 40)))
    assert "raw Criteo" in own.reading.notes and "raw Criteo" not in duck.reading.notes
    assert contents(own) == contents(duck)


@pytest.mark.parametrize("delimiter", "§→")
def test_criteo_may_have_a_delimiter_of_several_bytes(read, delimiter):
    rows = (
        ["1", *["5"] * 13, *(f"ab{n * at % 11:06x}" * ((n + at) % 7 > 0) for at in range(26))]
        for n in range(50)
    )
    text = "\n".join("\t".join(row).rstrip() for row in rows)
    other = read(text.replace("\t", delimiter), delimiter=delimiter)
    assert "raw Criteo" in other.reading.notes and contents(other) == contents(read(text))


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ("a", "data row 31 has 1 fields, and not 2 to 5"),
        ("a\t" * 8 + "a", "data row 31 has 9 fields"),
        ('"a"\tb', "a quote after data row 30; give --format csv"),
        ("a" * 200, "longer than 100 characters"),
    ],
)
def test_its_errors_count_rows_across_pieces(tmp_path, monkeypatch, last, words):
    monkeypatch.setattr("sim.traces.formats.text.unquoted._PIECE_CHARACTERS", 25)
    monkeypatch.setattr("sim.traces.formats.text.lines.MAX_LINE_BYTES", 100)
    (tmp_path / "x").write_text("a\tb\n\n" * 30 + last)
    with pytest.raises(InputError, match=words):
        split(tmp_path / "x")

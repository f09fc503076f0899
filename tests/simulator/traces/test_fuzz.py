"""The parsers that we wrote ourselves give a value or an `InputError`, whatever they are fed."""

import io
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sim
from sim.config.placement import Scores, parse_rule
from sim.support.units import parse_bytes, parse_duration_ms, parse_size
from sim.traces.prepare.ids import IdParser
from ssdcache import InputError
from tests.support.exhaustive import all_in_ci
from tests.support.traces import FIXTURES

WORDS = [
    "hbm",
    "ssd",
    "readonly",
    "train",
    "infer",
    "inf",
    ":",
    ":",
    "-",
    ",",
    "0",
    "1",
    "9",
    ".",
    "e",
    "%",
    "MiB",
    "kB",
    "ms",
    " ",
    "_",
    "٣",
]
near_misses = st.lists(st.sampled_from(WORDS), max_size=9).map("".join) | st.text(max_size=12)
edits = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=4)


def edited(data, changes):
    data = bytearray(data)
    for place, byte in changes:
        data[place % len(data)] = byte
    return bytes(data)


@settings(max_examples=all_in_ci(500, otherwise=100))
@given(near_misses)
def test_quantities_and_rules(text):
    for parse in (
        parse_bytes,
        parse_duration_ms,
        lambda *given: parse_size(*given).rows(512, 1000),
    ):
        with suppress(InputError):
            assert parse("flag", text) >= 0
    with suppress(InputError):
        assert all(score > 0 for _, score in Scores([parse_rule(text)]).ranked("train", 1))


@given(
    st.integers(0, 10**9),
    st.sampled_from([("B", 1), ("kB", 1000), ("KiB", 1024), ("mib", 2**20), (" GB", 10**9)]),
)
def test_units_are_exact(amount, unit):
    assert parse_bytes("flag", f"{amount}{unit[0]}") == amount * unit[1]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9), st.integers(0, 30)), max_size=6))
def test_later_rules_override_earlier_ones_size_by_size(rules):
    scores = Scores(
        parse_rule(f"dram:{start}B-{start + length}B:{score}") for start, length, score in rules
    )
    for size in range(20):
        expected = [score for start, length, score in rules if start <= size < start + length]
        assert dict(scores.ranked("infer", size)).get("dram", 0) == [0, *expected][-1]


@settings(max_examples=all_in_ci(300, otherwise=60))
@given(st.text("0123456789-+.eE,| []'a^;N", max_size=24), st.integers(-(2**70), 2**70))
def test_cells(text, number):
    with suppress(InputError):
        assert len(IdParser("column").parse(np.array([text])).ids) <= len(text)
    assert IdParser("column", height=997).parse(np.array([str(number)])).ids.tolist() == [
        number % 997
    ]


@settings(max_examples=all_in_ci(300, otherwise=60))
@given(
    st.text("0123456789", max_size=21) | st.text("019aeNA_é", max_size=19),
    st.sampled_from([None, 997]),
)
def test_the_quick_look_at_a_cell_agrees_with_the_close_one(text, height):
    """With a padding ID, every cell gets the close look."""
    quick, close = (IdParser("c", height=height, padding_id=unused) for unused in (None, "unused"))
    cells = np.array([text])
    assert quick.parse(cells).ids.tolist() == close.parse(cells).ids.tolist()
    assert quick.met["folded"] == close.met["folded"]


@pytest.mark.parametrize("name", ["extra_legacy.pt", "tiny_t3_bs4.pt"])
@settings(max_examples=all_in_ci(300, otherwise=60))
@given(edits, st.booleans())
def test_torch_files(tmp_path_factory, name, changes, inside):
    data = (FIXTURES / "torch" / name).read_bytes()
    if inside and name.startswith("tiny"):
        # Past the zip's checksums, so that the damage reaches the unpickler.
        with (
            zipfile.ZipFile(io.BytesIO(data)) as source,
            zipfile.ZipFile(copy := io.BytesIO(), "w") as target,
        ):
            for member in source.namelist():
                content = source.read(member)
                target.writestr(
                    member, edited(content, changes) if member.endswith(".pkl") else content
                )
        data = copy.getvalue()
    else:
        data = edited(data, changes)
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(data)
    with suppress(InputError):
        assert sim.read_trace(path, format="torch").lookups > 0

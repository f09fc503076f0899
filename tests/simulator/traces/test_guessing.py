"""Headers, the choice of columns, and long logs, where no flag says."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

import sim
from ssdcache import InputError
from tests.support.traces import contents, counts_by_table

USERS, ITEMS = [n % 3 + 10 for n in range(24)], [n % 5 + 40 for n in range(24)]
FRAME = pd.DataFrame({"user_id": USERS, "item_id": ITEMS})
BODY = FRAME.to_csv(index=False, header=False)
FLAGS, SPREAD = [n % 2 for n in range(24)], [n * 977 % 5000 for n in range(24)]
TIMES = [1_800_000_000 + 31 * n for n in SPREAD]


def pasted_columns(trace):
    return shlex.split(re.search(r"--columns (.*?) to ", trace.reading.warnings[0])[1])[0]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, SPREAD) for name in ("time_ms", "hourmin", "play_duration", "duration_ms")),
        *((name, SPREAD) for name in ("track_length_seconds", "played_ratio_pct", "numerical_7")),
        *((name, FLAGS) for name in ("is_organic", "long_view", "like", "follow", "has_image")),
        ("ts/list", [[n, n] for n in SPREAD]),
        ("click_seq", [[n, 0] for n in FLAGS]),
        ("verified", ["True", "False"] * 12),
    ],
)
def test_what_is_plainly_no_table_is_left_out(name, values):
    trace = sim.read_trace(FRAME.assign(**{name: values}))
    assert (list(trace.reading.left_out), trace.reading.warnings) == ([name], [])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("gender", FLAGS),
        ("session_id", TIMES),
        ("duration_bucket", SPREAD),
        ("click_seq", [[n, n + 1] for n in SPREAD]),
        ("C7", [1_500_000_000, 900_000_000] * 12),
    ],
)
def test_what_may_well_be_a_table_is_taken(name, values):
    trace = sim.read_trace(FRAME.assign(**{name: values}))
    promised = name in ("session_id", "duration_bucket")
    assert (trace.reading.left_out, len(trace.reading.warnings)) == ({}, not promised)


@pytest.mark.parametrize(
    ("name", "values", "taken"),
    [
        ("created", TIMES, False),
        ("created", [1000 * time for time in TIMES], False),
        ("created", [20310100 + n for n in range(1, 25)], False),
        ("watching_times", SPREAD, False),
        ("seen", ["10:15:00"] * 24, False),
        ("target", SPREAD, False),
        ("batch", sorted(FLAGS), False),
        ("id", SPREAD, False),
        ("likes", SPREAD, True),
        ("x", np.array(SPREAD, float), True),
        ("review", ["it was very good indeed"] * 24, True),
    ],
)
def test_a_doubtful_column_gets_the_flag_to_paste(name, values, taken):
    frame = FRAME.assign(**{name: values})
    trace = sim.read_trace(frame)
    assert len(trace.tables) == 2 + taken and repr(name) in trace.reading.warnings[0]
    settled = sim.read_trace(frame, columns=pasted_columns(trace))
    assert contents(settled) == contents(trace)
    # Whether prose is a list of words is a guess of its own.
    assert ["--list-separator" in w for w in settled.reading.warnings] == [True] * (
        name == "review"
    )


def test_labels_and_times_without_a_header(read):
    text = FRAME.assign(t=TIMES, y=FLAGS)[["y", "user_id", "item_id", "t"]].to_csv(
        index=False, header=False
    )
    trace = read(text)
    assert trace.reading.left_out == {"0": "labels", "3": "times"}
    assert pasted_columns(trace) == "1,2"
    assert len(read(text, table_rows="2,20,50,100").tables) == 4


def test_a_lone_column_is_taken_whatever_its_numbers_look_like(read):
    assert read("\n".join(map(str, TIMES))).lookups == 24


@pytest.mark.parametrize("odd", ["0.25", "1.2E+11", '"3,5"'])
def test_a_column_that_nobody_asked_for_never_stops_a_run(read, odd, monkeypatch):
    monkeypatch.setattr("sim.traces.formats.text.streaming.BATCH_CELLS", 2**14)
    text = "user_id,my item,x\n" + "7,8,0\n" * 3000 + f"7,9,{odd}\n"
    trace = read(text, batch_size=100)
    assert counts_by_table(trace) == {"user_id": (3001, 1), "my item": (3001, 2)}
    assert pasted_columns(trace) == "user_id,my item"
    with pytest.raises(InputError, match="column 'x'"):
        read(text, columns="user_id,x")


def test_a_fault_in_a_column_named_as_ids_names_the_way_round(read):
    with pytest.raises(InputError, match=r"fractional.*--columns"):
        read("user_id,item_id\n" + BODY + "1.5,2\n")


@pytest.mark.parametrize(
    "top",
    [
        "Keys,\nuser_id,item_id\n",
        "sparse,sparse\nuser_id,item_id\n",
        "who,what\nuser_id,item_id\n",
        "user_id,item_id\nint64,int64\n",
        "user_id,item_id\nKunde,Artikel\n",
    ],
)
def test_a_header_of_two_rows(read, top):
    trace = read(top + BODY)
    assert counts_by_table(trace) == {"user_id": (24, 3), "item_id": (24, 5)}
    assert trace.reading.warnings == []


def test_the_grouped_columns_of_pandas(read):
    frame = FRAME.set_axis(pd.MultiIndex.from_tuples([("user", "id"), ("item", "id")]), axis=1)
    for written in (frame, frame.rename_axis("row")):
        assert counts_by_table(read(written.to_csv())) == {"user": (24, 3), "item": (24, 5)}


def test_one_odd_id_is_no_header(read):
    assert read("guest\tU1\tN7\n2\tU13\tN8\n3\tU1\tN9\n").samples == 3


def test_one_odd_id_is_no_second_header(read):
    assert read("user_id,item_id\nguest,A17\n" + BODY).samples == 25


@pytest.mark.parametrize("top", ["label,1,2", "label,301,207", "y,0,1"])
def test_a_header_with_numbers_among_its_names(read, top):
    trace = read(f"{top}\n0,60,80\n1,60,81\n0,61,80\n")
    assert (trace.lookups, trace.distinct_rows) == (6, 4)


def test_a_header_of_nothing_but_numbers(read):
    assert read("0,1\nab12,60\nab13,60\n").samples == 2
    assert read("0,1,2\n0.5,60,80\n0.25,60,81\n").samples == 2
    numbered = read("0,1,2\n40,60,80\n41,60,81\n")
    assert numbered.samples == 2 and "--no-header" in numbered.reading.warnings[0]
    assert read("0,1,2\n3,4,5\n").samples == 2
    doubtful = read("0,1\n" + BODY)
    assert doubtful.samples == 25 and "--header" in doubtful.reading.warnings[0]
    for header, samples in ((True, 24), (False, 25)):
        trace = read("0,1\n" + BODY, header=header, columns="0,1")
        assert (trace.samples, trace.reading.warnings) == (samples, [])


LOG = "0,0,6\n0,1,6\n0,0,7\n1,0,9\n1,1,6\n1,1,8\n"
LOG_COUNTS = {"0": (3, 3), "1": (3, 2)}


@pytest.mark.parametrize(
    ("header", "sure"),
    [
        ("step,table,indices", True),
        ("step,table_name,index", True),
        ("iteration,TableIdx,row", True),
        ("batch_id,table_id,embedding_id", True),
        ("step,table,item_id", False),
        ("step,feature,value", False),
        ("step,slot,feasign", False),
    ],
)
def test_a_long_log_under_other_names(read, header, sure):
    trace = read(f"{header}\n{LOG}", batch_size=None)
    assert (counts_by_table(trace), trace.steps) == (LOG_COUNTS, 2)
    assert ["--table-column" in warning for warning in trace.reading.warnings] == [True] * (
        not sure
    )


@pytest.mark.parametrize(
    ("top", "table", "ids"),
    [("", "1", "2"), ("step,t,r\n", "t", "r"), ("n,which,idx\n", "which", "idx")],
)
def test_a_likely_log_is_never_read_as_samples_in_silence(read, top, table, ids):
    assert f"--table-column {table} --id-column {ids}" in read(top + LOG).reading.warnings[0]
    trace = read(top + LOG, table_column=table, id_column=ids, batch_size=None)
    assert (counts_by_table(trace), trace.reading.warnings) == (LOG_COUNTS, [])


def test_samples_with_a_column_named_like_tables_stay_samples():
    trace = sim.read_trace(FRAME.assign(slot_id=FLAGS))
    assert (len(trace.tables), trace.reading.warnings) == (3, [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"id_column": "c"}, "--table-column"),
        ({"table_column": "b"}, "--id-column which of these holds the IDs: a, c"),
        ({"table_column": "b", "id_column": "c", "columns": "a"}, "--id-column alone"),
    ],
)
def test_half_named_logs_are_asked_about(read, options, words):
    with pytest.raises(InputError, match=words):
        read("a,b,c\n" + LOG, **options)


@pytest.mark.parametrize("options", [{}, {"table_rows": 6}])
@pytest.mark.parametrize("kind", [int, str])
def test_minus_one_is_pruned_in_a_log_and_called_out_elsewhere(options, kind):
    ids = list(map(kind, [-1, 0, 5, 3, 2]))
    log = sim.read_trace({"table": [0] * 5, "id": ids}, **options)
    assert (log.lookups, log.skipped_lookups) == (4, 1)
    padded = sim.read_trace({"table": [0] * 5, "id": ids}, padding_id=0, **options)
    assert (padded.lookups, padded.skipped_lookups) == (3, 2)
    assert "--padding-id=-1" in sim.read_trace({"id": ids}, **options).reading.warnings[0]
    assert not sim.read_trace({"id": [*ids, kind(-77)]}, **options).reading.warnings


@pytest.mark.parametrize("kind", [int, str, "{} ".format])
def test_folded_ids_get_a_note_with_their_share(kind):
    columns = {"a_id": [0, 1, 2, 9], "b_id": [5, 6, 7, 8], "c_id": [0, 1, 2, 3]}
    columns = {name: list(map(kind, ids)) for name, ids in columns.items()}
    note = sim.read_trace(columns, table_rows=4).reading.notes[0]
    assert "folded" in note and note.endswith("(100.0% of 'b_id', 25.0% of 'a_id')")
    assert "folded" not in str(sim.read_trace(columns, table_rows=10).reading.notes)

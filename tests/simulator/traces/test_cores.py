"""A prepared trace does not depend on how its work was divided."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sim
from ssdcache import TraceRecorder
from tests.support.traces import zipf_ids

# Tiny IDs and hashed ones; then tables whose IDs outgrow 32 bits, or turn negative, only late.
IDS = zipf_ids(0, 4000, [5, 300, 10**7, 2**32, 5000, 5000])
IDS[3000::2, 4] += 2**32
IDS[3500::2, 5] *= -1
NAMES = list(map(str, range(6)))
BATCH = 90


@pytest.fixture(params=[(1, 2**21), (2, 700), (5, 6000)], ids=str, autouse=True)
def division(request, monkeypatch):
    cores, cells = request.param
    monkeypatch.setattr("sim.support.cores._LEAST_VALUES", 0)
    for module in ("support.cores", "traces.formats.parquet"):
        monkeypatch.setattr(f"sim.{module}.cores", lambda: cores)
    for module in ("sheet", "parquet", "recording"):
        monkeypatch.setattr(f"sim.traces.formats.{module}.BATCH_CELLS", cells)
    monkeypatch.setattr("sim.traces.formats.memory._CACHED_CELLS", 100)


def check(trace, ids):
    numbers, rows, counts = {}, [], []
    for start in range(0, len(ids), BATCH):
        columns = ids[start : start + BATCH].T.tolist()
        step = Counter((table, each) for table, own in enumerate(columns) for each in own)
        rows += [numbers.setdefault(row, len(numbers)) for row in step]
        counts += step.values()
    assert (trace.rows.tolist(), trace.counts.tolist()) == (rows, counts)
    assert list(zip(trace.row_tables.tolist(), trace.raw_ids.tolist(), strict=True)) == [*numbers]


def test_a_matrix():
    check(sim.read_trace(IDS, batch_size=BATCH), IDS)
    check(sim.read_trace(IDS, batch_size=BATCH, columns="5,1"), IDS[:, [5, 1]])


def test_parquet_whose_columns_end_their_batches_in_different_places(tmp_path):
    columns = dict(zip(NAMES, IDS.T, strict=True))
    columns["1"] = pa.array(IDS[:, 1].astype(str)).dictionary_encode()
    pq.write_table(pa.table(columns), tmp_path / "ids.parquet", row_group_size=333)
    check(sim.read_trace(tmp_path / "ids.parquet", batch_size=BATCH, columns=NAMES), IDS)


def test_a_recording(tmp_path):
    ids = IDS[:, :5] << 9
    with TraceRecorder(tmp_path) as recorder:
        for start in range(0, len(ids), BATCH):
            recorder.record(dict(zip(NAMES, ids[start : start + BATCH].T, strict=False)))
    check(sim.read_trace(tmp_path), ids)


def test_the_callers_arrays_are_left_as_they_were():
    columns = np.asfortranarray(IDS)
    sim.read_trace(columns, batch_size=BATCH, table_rows=100)
    sim.read_trace(columns, batch_size=len(IDS))
    assert (columns == IDS).all()

"""Reading 2M samples shaped like Criteo's, against the library's bare scan plus preparing."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sim
from bench.conftest import ROOT
from bench.measuring import dlrm_ids, interleaved, timed, warm_seconds

NAMES = [f"C{number}" for number in range(1, 27)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("criteo")
    ids = np.asfortranarray(dlrm_ids(250, 8000)[0] * 2654435761 % 2**32)
    table = pa.table(dict(zip(NAMES, ids.T, strict=True)))
    dense = ", ".join(f"C{number} % 1000 AS I{number}" for number in range(1, 14))
    hashed = ", ".join(f"printf('%08x', {name}) AS {name}" for name in NAMES)
    samples = duckdb.from_arrow(table).project(f"C1 % 2 AS label, {dense}, {hashed}")
    samples.to_csv(str(folder / "day_0"), sep="\t", header=False)
    samples.to_parquet(str(folder / "day_0.parquet"))
    return folder, ids


def scan_text(path):
    columns = dict.fromkeys(["label", *(f"I{n}" for n in range(13)), *NAMES], "VARCHAR")
    relation = duckdb.read_csv(
        str(path), sep="\t", header=False, auto_detect=False, columns=columns
    )
    return sum(
        batch.num_rows for batch in relation.project(", ".join(NAMES)).to_arrow_reader(2**16)
    )


def scan_parquet(path):
    return sum(batch.num_rows for batch in pq.ParquetFile(path).iter_batches(columns=NAMES))


@pytest.mark.parametrize(("name", "scan"), [("day_0", scan_text), ("day_0.parquet", scan_parquet)])
def test_reading(benchmark, report, files, name, scan):
    folder, ids = files
    expected = sim.read_trace(ids)
    assert sim.read_trace(folder / name).distinct_rows == expected.distinct_rows
    assert scan(folder / name) == len(ids)
    seconds = interleaved(
        benchmark,
        3,
        ours=timed(lambda: sim.read_trace(folder / name)),
        scan=timed(lambda: scan(folder / name)),
        preparing=timed(lambda: sim.read_trace(ids)),
    )
    allowed = 2 * seconds["scan"] + seconds["preparing"]
    what = f"reading {name}, against twice a scan of {seconds['scan']:.2f} s plus preparing"
    report(what, seconds["ours"], allowed, seconds["ours"] / allowed, at_most=1)


def test_raw_text_against_the_release(benchmark, report, release, files):
    statement = f"sim.read_trace({str(files[0] / 'day_0')!r})"
    ours, theirs = (warm_seconds(source, "pass", statement) for source in (ROOT, release))
    seconds = interleaved(benchmark, 3, ours=ours, release=theirs)
    what = f"Criteo text, prepared ({files[1].size / seconds['ours'] / 1e6:.1f}M lookups/s)"
    report(what, *seconds.values(), seconds["release"] / seconds["ours"], at_least=2)

"""Reading 2M samples shaped like Criteo's, against pyarrow reading and numbering their IDs."""

from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import sim
from bench.measuring import CRITEO_LOOKUPS, dlrm_ids, figure, interleaved, timed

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
    return folder, ids.size


def text_columns(path):
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=["label", *(f"I{n}" for n in range(13)), *NAMES]),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
        pyarrow.csv.ConvertOptions(
            include_columns=NAMES, column_types=dict.fromkeys(NAMES, pa.binary())
        ),
    ).columns


def parquet_columns(path):
    return pq.read_table(path, columns=NAMES).columns


def distinct_ids(columns):
    """Each column is numbered, on every core."""
    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        numbered = threads.map(pa.ChunkedArray.dictionary_encode, columns)
        return sum(len(column.chunks[-1].dictionary) for column in numbered)


@pytest.mark.parametrize(
    ("what", "name", "columns"),
    [("Raw text", "day_0", text_columns), ("Parquet", "day_0.parquet", parquet_columns)],
)
def test_reading(benchmark, report, compare, files, what, name, columns):
    folder, lookups = files
    assert sim.read_trace(folder / name).distinct_rows == distinct_ids(columns(folder / name))
    seconds = interleaved(
        benchmark,
        3,
        ours=timed(lambda: sim.read_trace(folder / name)),
        peer=timed(lambda: distinct_ids(columns(folder / name))),
    )
    compare(f"{what} to a prepared trace", *seconds.values())
    if columns is text_columns:
        rate = lookups / seconds["ours"]
        hours = f"{CRITEO_LOOKUPS / rate / 3600:.1f} hours, once"
        report("`convert`, from raw text", figure(rate / 1e6) + "M lookups a second", hours)


def test_against_bare_decoding(benchmark, compare, big_parquet, big_trace):
    def decode():
        batches = pq.ParquetFile(big_parquet).iter_batches()
        assert sum(batch.num_rows for batch in batches) == big_trace.samples

    seconds = interleaved(
        benchmark, 5, ours=timed(lambda: sim.read_trace(big_parquet)), peer=timed(decode)
    )
    compare("The MLPerf trace from Parquet to a prepared trace", *seconds.values())

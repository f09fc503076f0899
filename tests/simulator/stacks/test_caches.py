"""How each stack groups, sizes and counts, against vectors and figures worked out by hand."""

import json

import numpy as np
import pytest

import sim
from ssdcache import InputError
from tests.reference.policies import finalise
from tests.support.traces import run_of, zipf_ids

SSD, UVM = "torchrec-ssd", "torchrec-uvm"


@pytest.fixture
def job(tmp_path):
    """A trace of tables, each given as (height, dim) and perhaps a dict of other fields."""

    def read(*tables, samples=4000):
        fields = {
            f"t{at}": {"height": height, "dim": dim} | dict(*more)
            for at, (height, dim, *more) in enumerate(tables)
        }
        (tmp_path / "tables.json").write_text(json.dumps(fields))
        ids = zipf_ids(0, samples, [table[0] for table in tables])
        columns = dict(zip(fields, ids.T, strict=True))
        return sim.read_trace(columns, batch_size=100, tables=tmp_path / "tables.json")

    return read


def caches_of(trace, **options):
    return sim.simulate(trace, **options).runs[0].to_dict()["caches"]


def layout_of(trace, **options):
    return [(c["rank"], c["tables"], c["cache_rows"] // 32) for c in caches_of(trace, **options)]


def test_ssd_has_a_cache_for_each_row_size_and_pooling(job):
    trace = job((32_000, 128), (32_000, 16), (3_200, 128, {"pooling": "mean"}), (100, 128))
    assert layout_of(trace, stack=SSD) == [
        (0, ["t0", "t3"], 200),
        (0, ["t1"], 200),
        (0, ["t2"], 20),
    ]
    assert len(caches_of(trace)) == 1


def test_uvm_sizes_each_rank_from_its_own_rows_and_rounds_up(job):
    trace = job((96_000, 128), (3_210, 128))
    assert layout_of(trace, stack=UVM, ranks=2) == [(0, ["t0"], 600), (1, ["t1"], 21)]
    assert layout_of(trace, stack=SSD, ranks=2) == [(0, ["t0"], 600), (1, ["t1"], 20)]


def test_uvm_without_the_pipeline_pads_rows_into_one_cache(job):
    [cache] = caches_of(job((32_000, 128), (32_000, 16)), stack=UVM, prefetch="none")
    assert (cache["dim"], cache["cache_rows"]) == (128, 12_800)
    assert cache["dram_bytes"] == 32_000 * 4 * (128 + 16)


@pytest.mark.parametrize("stack", [SSD, UVM])
def test_each_cache_counts_as_if_its_tables_were_a_trace_of_their_own(stack):
    heights = [5000, 700, 9000]
    ids = zipf_ids(0, 6000, heights)
    trace = sim.read_trace(ids, batch_size=100, table_rows=heights)
    for cache in caches_of(trace, stack=stack, ranks=2, load_factor=0.03):
        own = [int(name) for name in cache["tables"]]
        alone = sim.read_trace(ids[:, own], batch_size=100, table_rows=[heights[t] for t in own])
        [run] = sim.simulate(alone, cache=cache["cache_rows"]).runs
        assert cache["unique_misses"] == run.totals.unique_misses


@pytest.mark.parametrize("stack", [SSD, UVM])
def test_a_rank_s_budget_goes_where_it_helps_most(tmp_path, stack):
    """One table goes round 3,000 rows, and the other never comes back to a row."""
    tables = {"loop": {"height": 4000, "dim": 32}, "scan": {"height": 10**6, "dim": 64}}
    (tmp_path / "tables.json").write_text(json.dumps(tables))
    columns = {"loop": np.arange(30_000) % 3000, "scan": np.arange(30_000)}
    trace = sim.read_trace(columns, batch_size=100, tables=tmp_path / "tables.json")
    loop, scan = caches_of(trace, stack=stack, cache="640KiB")
    assert 620 * 2**10 < 128 * loop["cache_rows"] + 256 * scan["cache_rows"] <= 640 * 2**10
    assert loop["cache_rows"] > 3500
    assert loop["unique_misses"] < 6000


@pytest.mark.parametrize(
    ("optimizer", "state_bytes"),
    [("rowwise_adagrad", 4), ("partial_rowwise_adam", 4 + 512), ("adam", 4 + 1024)],
)
def test_ssd_keeps_the_state_of_every_declared_row_in_hbm(job, optimizer, state_bytes):
    rows = 204_184_588  # MLPerf's
    [cache] = caches_of(job((rows, 128)), stack=SSD, cache=3200, optimizer=optimizer)
    assert cache["hbm_bytes"] == 3200 * (512 + 20) + rows * state_bytes


def test_every_ssd_cache_has_its_own_memtables(job):
    caches = caches_of(job((32_000, 128), (32_000, 16)), stack=SSD)
    assert [cache["dram_bytes"] // 2**30 for cache in caches] == [2, 2]


@pytest.mark.parametrize(("dim", "item_bytes"), [(32, 192), (64, 304), (128, 600), (256, 1184)])
def test_l2_holds_what_cachelib_s_size_classes_allow(job, dim, item_bytes):
    [run] = sim.simulate(job((32_000, dim)), stack=SSD, l2="1GiB").runs
    assert run.config.l2_rows == 2**30 // item_bytes


def test_l2_writes_clean_victims_too(job):
    runs = sim.simulate(job((32_000, 4)), stack=["ssdcache", SSD], mode="infer", cache=320, l2=99)
    assert [run.totals.rows_written > 0 for run in runs.runs] == [False, True]


def test_uvm_has_no_drive(job):
    [run] = sim.simulate(job((32_000, 128)), stack=UVM, cache=320, l2="1GiB").runs
    for name in ("dwpd", "ssd_life_days", "written_bytes_per_day", "drives_for_speed"):
        assert run.totals[name] is None
    assert "torchrec-uvm has no use for --l2." in run.warnings


def test_quantised_rows_are_for_uvm_inference(job):
    trace = job((32_000, 128))
    sizes = [
        sim.simulate(trace, stack=UVM, mode="infer", dtype=dtype).runs[0].config.row_bytes
        for dtype in ("fp16", "int8", "int4")
    ]
    assert sizes == [256, 144, 80]  # with a scale and a bias, aligned to 16


@pytest.mark.parametrize(
    ("stack", "options", "reason"),
    [
        (SSD, {"optimizer": "sgd"}, "cannot run sgd"),
        (SSD, {"dtype": "int8"}, "takes fp32 and fp16"),
        (SSD, {"policy": "fbgemm-lfu"}, "only FBGEMM's UVM cache"),
        (SSD, {"l2_write_back": "dirty"}, "every victim"),
        (SSD, {"dim": 6}, "multiple"),
        (UVM, {"dtype": "int4"}, "--mode infer"),
        (UVM, {"dtype": "bf16"}, "no bf16"),
        (UVM, {"policy": "fbgemm-lfu", "prefetch": "lookahead:1"}, "no pipeline"),
        (UVM, {"backward_time": "30ms", "step_time": "20ms"}, "part of the --step-time"),
        ("ssdcache", {"dtype": "int8"}, "no int8"),
        ("fbgemm", {}, "torchrec-ssd"),
    ],
)
def test_a_stack_refuses_what_its_software_does(stack, options, reason):
    trace = sim.read_trace(zipf_ids(0, 1000, [5000]), batch_size=100, table_rows=[5000])
    with pytest.raises(InputError, match=reason):
        sim.simulate(trace, stack=stack, **options)


def lfu_counts(steps, sets, height):
    trace = sim.read_trace({"step": list(range(len(steps))), "item_id": steps}, table_rows=[height])
    run = run_of(trace, stack=UVM, policy="fbgemm-lfu", cache=32 * sets)
    return [run.steps[name].tolist() for name in ("unique_misses", "conflict_misses", "evictions")]


def test_fbgemm_s_lfu_on_one_set():
    steps = [[*range(32)] * 2, [40], [40, 5], [41, 41, 41, 42]]
    assert lfu_counts(steps, 1, 99) == [[32, 1, 1, 2], [0, 1, 0, 1], [0, 0, 1, 1]]
    # A row that the step hits is not pinned.
    assert lfu_counts([[*range(1, 32)] * 3 + [0], [0, 50, 50]], 1, 99) == [[32, 1], [0, 1], [0, 1]]


def test_fbgemm_s_lfu_on_three_sets():
    mixed = [[finalise(100 * step + at + 1) for at in range(100)] for step in range(10)]
    steps = [[m % 600 * ((m >> 32) % 600) // 600 for m in step] for step in mixed]
    assert lfu_counts(steps, 3, 600) == [
        [85, 63, 61, 53, 55, 56, 63, 52, 50, 54],
        [1, 15, 20, 18, 31, 36, 40, 36, 35, 39],
        [0, 36, 41, 35, 24, 20, 23, 19, 15, 16],
    ]

"""What a miss costs in each stack, against figures worked out by hand."""

import numpy as np
import pytest

import sim
from ssdcache import InputError

SSD, UVM = "torchrec-ssd", "torchrec-uvm"
ROWS = 1000  # new ones in each step
LINK_MS = ROWS * 512 / 25e9 * 1e3


@pytest.fixture(scope="module")
def fresh():
    return sim.read_trace(np.arange(60 * ROWS), batch_size=ROWS, table_rows=[10**6])


def run_on(trace, **options):
    return sim.simulate(trace, **{"cache": 6400, "warmup": 30} | options).runs[0]


@pytest.mark.parametrize(
    ("options", "read_us"),
    [
        ({"stack": "ssdcache"}, 80 / 32),
        ({"stack": "ssdcache", "queue_depth": 8}, 80 / 8),
        ({}, 80 / 5),
        ({"io_uring": False}, 80),
        ({"io_uring": False, "shards": 4}, 80 / 4),
        ({"shards": 4}, 80 / 20),
        ({"drives": 8}, 80 / 5),
        ({"queue_depth": 64}, 4.2),  # its one thread's CPU
        ({"queue_depth": 64, "device": "sata", "drives": 4}, 1e6 / 72_000),
        ({"queue_depth": 64, "device": "sata", "drives": 4, "shards": 2}, 1e6 / 72_000 / 2),
    ],
)
def test_reads_in_flight(fresh, options, read_us):
    run = run_on(fresh, **{"stack": SSD, "mode": "infer"} | options)
    assert run.steps["read_duration_ms"] == pytest.approx(ROWS * read_us / 1e3)


def test_the_ranks_of_a_host_share_its_drives(fresh):
    trace = sim.read_trace(np.arange(120 * ROWS).reshape(-1, 2), batch_size=ROWS)
    options = {"stack": SSD, "ranks": 2, "device": "sata", "queue_depth": 64, "mode": "infer"}
    apart, together = (
        run_on(trace, ranks_per_host=count, **options).steps["read_duration_ms"] for count in (1, 2)
    )
    assert together == pytest.approx(2 * apart)


@pytest.mark.parametrize(
    ("gib", "amplification"), [(1, 0.86), (2, 1.3), (16, 2.7), (128, 4.3), (1024, 7.6)]
)
def test_amplification_follows_the_declared_tables(gib, amplification):
    trace = sim.read_trace(np.arange(60 * ROWS), batch_size=ROWS, table_rows=[gib * 2**21])
    for init, expected in {"preload": amplification, "lazy": 0.86}.items():
        factors = run_on(trace, stack=SSD, init=init).totals.wear_factors
        assert factors["write_amplification"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize(("backward_ms", "stall_ms"), [(0, 0), (3, 0), (10, 6), (20, 16)])
def test_the_embedding_backward_hides_no_prefetch(fresh, backward_ms, stall_ms):
    """A prefetch takes 16 ms of the 20 to read, between copying its victims out and its rows in."""
    times = {"backward_time": f"{backward_ms}ms", "step_time": "20ms"}
    run = run_on(fresh, stack=SSD, mode="infer", prefetch="lookahead:1", **times)
    assert run.steps["stall_ms"] == pytest.approx(stall_ms and stall_ms + 2 * LINK_MS, abs=1e-6)


def test_uvm_pays_the_link_for_rows_in_and_out(fresh):
    run = run_on(fresh, stack=UVM, prefetch="none")
    assert run.steps["stall_ms"] == pytest.approx(2 * LINK_MS)
    assert run.steps["read_duration_ms"] == pytest.approx(0)


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    {"sgd": 0, "rowwise_adagrad": 0, "adagrad": 1, "partial_rowwise_adam": 1, "adam": 2}.items(),
)
def test_uvm_state_crosses_the_link_both_ways_even_for_hits(optimizer, copies):
    trace = sim.read_trace(np.arange(120 * ROWS) % ROWS, batch_size=2 * ROWS, table_rows=[10**6])
    options = {"stack": UVM, "optimizer": optimizer, "step_time": "0.1ms", "dtype": "fp16"}
    run = run_on(trace, **options)
    assert run.totals.hit_rate == 1
    assert run.steps["stall_ms"] == pytest.approx(2 * copies * LINK_MS)
    assert run.totals.state_transfer_ms == pytest.approx(run.totals.stall_ms)
    assert ("the optimizer's state" in run.verdict) == bool(copies)
    for spared in ({"mode": "infer"}, {"place": "hbm:inf"}):
        assert run_on(trace, **options, **spared).totals.stall_ms == 0


def test_the_state_on_the_link_hides_no_prefetch(fresh):
    run = run_on(fresh, stack=UVM, optimizer="adam", step_time="0.01ms")
    assert run.steps["stall_ms"] == pytest.approx((4 + 2) * LINK_MS - 0.01)


def test_the_link_is_given_or_the_profiles_or_the_default(fresh, tmp_path):
    (old := tmp_path / "old.toml").write_text('format = 1\nlink_bandwidth = "5000000000B/s"')
    (bare := tmp_path / "bare.toml").write_text("read_iops = 1000")
    for gb_s, options in [
        (50, {"link": "50GB/s"}),
        (50, {"link": "50GB/s", "device": old}),
        (5, {"device": old}),
        (25, {"device": bare}),
        (25, {"device": "pcie5-tlc"}),
    ]:
        run = run_on(fresh, stack=UVM, prefetch="none", **options)
        assert run.config.link_bytes_per_second == gb_s * 10**9
        assert run.steps["stall_ms"] == pytest.approx(2 * LINK_MS * 25 / gb_s)
        assert any("no use for --device" in each for each in run.warnings) == (gb_s == 25)


@pytest.mark.parametrize("link", [50, "50GB", "400Gb/s", "0GB/s", "-1GB/s", "fastB/s"])
def test_a_bad_link_is_refused(fresh, link):
    with pytest.raises(InputError, match="link"):
        run_on(fresh, link=link)


def test_conflict_rows_cross_the_link_in_forward_and_backward():
    """Of 100 rows, each looked up three times, the same 68 never find a way."""
    trace = sim.read_trace(np.arange(18_000) % 100, batch_size=300, table_rows=[100])
    run = run_on(trace, stack=UVM, cache=32)
    assert run.steps["stall_ms"] == pytest.approx((3 + 2) * 68 * 512 / 25e9 * 1e3)
    assert run.totals.offload_efficiency < 1


def test_rows_that_were_just_written_are_read_from_memtables():
    trace = sim.read_trace(np.arange(60 * ROWS) % 20_000, batch_size=ROWS, table_rows=[10**6])
    run = run_on(trace, stack=SSD)
    assert run.steps["memtable_hits"].tolist() == run.steps["rows_read"].tolist() == [ROWS] * 30
    assert run.steps["read_duration_ms"] == pytest.approx(ROWS * 4.2 / 1e3)

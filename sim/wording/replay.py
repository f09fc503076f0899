"""What a replay ran, and where its clocks and RocksDB's counters should not be believed."""

from collections.abc import Iterator

import numpy as np

from sim.config.device import CLASSES, Device
from sim.results.runs import Run
from sim.results.summary import Replayed, StoreFacts
from sim.support.units import counted, show_number, show_rate
from sim.wording.advice import of_a_busy_machine


def what_ran(replayed: Replayed, hosts: int) -> str:
    """Empty if the job has only one cache."""
    count, of = len(replayed.caches), replayed.job_caches
    if of == 1:
        return ""
    if count == 1:
        alone = f"This is the busiest of the job's {of:,} caches alone, on rank {replayed.ranks[0]}"
        if (others := replayed.host_caches - 1) == 0:
            return f"{alone}."
        return f"{alone}; in the job, its host also runs {counted(others, 'other cache')}."
    ranks = counted(len(replayed.ranks), "rank")
    if count == of:
        return f"These are all {of:,} caches of the job together, on {ranks}."
    return (
        f"These are the {count:,} caches of host {replayed.host} together, on {ranks}; it is the "
        f"busiest of {hosts:,}."
    )


def warnings(run: Run, device: Device | None, of_a_longer_job: bool) -> Iterator[str]:
    assert run.replay
    totals, store, replayed = run.totals, run.replay.store, run.replay.replayed
    yield from of_a_busy_machine(totals.busy_cores, "Replay")
    if len(replayed.ranks) > replayed.cores:
        yield (
            f"{counted(len(replayed.ranks), 'rank')} shared {counted(replayed.cores, 'core')}, so "
            "these times may be too slow. Replay on the job's host, or with --busiest-cache."
        )
    if of_a_longer_job:
        yield (
            "A replay runs only the recorded steps, and the job's length has only sized its "
            "caches. To measure more of the job, record more of it."
        )
    if (drives := run.config.drives) > 1:
        yield (
            f"The setup has {drives:,} drives on a host, and the replay used whatever holds "
            f"{store.folder}. To measure them all, stripe them under --store-dir."
        )
    if not store.has_drive:
        yield (
            f"The store is on {store.file_system}, with no drive behind it: times are of "
            "memory. Put --store-dir on the drive."
        )
    elif not store.settings.direct_io and not store.page_cache:
        yield (
            f"The file system ({store.file_system}) has no direct IO, so the page "
            "cache may have served reads. Put --store-dir on one that has."
        )
    elif store.settings.direct_io and totals.file_read_bytes and totals.device_read_bytes == 0:
        yield (
            f"The operating system saw no drive read, so {store.file_system} may have "
            "no local drive behind it. Put --store-dir on the drive."
        )
    yield from _above_ceiling(run, store, device)


def _above_ceiling(run: Run, store: StoreFacts, device: Device | None) -> Iterator[str]:
    """Without a device, the ceiling is that of the fastest class. A calibration is no ceiling."""
    ceiling, whose = CLASSES["pcie5-tlc"], "any drive class"
    if device and not device.calibrated:
        ceiling, whose = device, device.name
        cure = "Go by the prediction for it, or describe this drive with `ssdcache calibrate`."
    elif store.has_drive and store.settings.direct_io:
        cure = "A memtable served it, not the drive; lower --write-buffer."
    else:
        cure = "Memory served it; replay on a drive, without --page-cache."
    for what, amount, duration, limit in (
        ("read rate", "rows_read", "read_duration_ms", ceiling.read_iops),
        ("read bandwidth", "read_bytes", "read_duration_ms", ceiling.read_bandwidth),
        ("write bandwidth", "written_bytes", "write_duration_ms", ceiling.write_bandwidth),
    ):
        rates = 1e3 * run.steps[amount] / np.maximum(run.steps[duration], 1e-9)
        if limit and (above := int(np.count_nonzero(rates > limit * run.config.drives))):
            most, reached = (
                f"{show_number(rate)} rows/s" if amount == "rows_read" else show_rate(rate)
                for rate in (limit * run.config.drives, rates.max())
            )
            yield (
                f"The {what} was above the ceiling of {whose} ({most}) in "
                f"{counted(above, 'step')}, up to {reached}. {cure}"
            )

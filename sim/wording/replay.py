"""Where a replay's clocks and RocksDB's counters should not be believed."""

from collections.abc import Iterator

import numpy as np

from sim.config.device import CLASSES, Device
from sim.results.summary import Figures, StoreFacts
from sim.support.units import counted, show_number, show_rate, show_share
from ssdcache.arrays import Array


def warnings(
    steps: Array, totals: Figures, store: StoreFacts, device: Device | None
) -> Iterator[str]:
    if totals.timeline_stall_ms is not None:
        yield (
            f"This host's lookup and update overran the step time in "
            f"{counted(totals.overrun_steps, 'step')}, which gave the prefetch extra time. "
            "The speed shown is what the same reads and writes would allow without it."
        )
    if not store.has_drive:
        yield (
            f"The store is on {store.file_system}, with no drive behind it: times are of "
            "memory. See --store-dir."
        )
    elif not store.settings.direct_io and not store.page_cache:
        yield (
            f"The file system ({store.file_system}) has no direct IO, so the page "
            "cache may have served reads."
        )
    elif store.settings.direct_io and totals.file_read_bytes and totals.device_read_bytes == 0:
        yield (
            f"The operating system saw no drive read, so {store.file_system} may have "
            "no local drive behind it."
        )
    if (totals.memtable_hit_rate or 0) > 0.5:
        yield (
            f"Memtables served {show_share(totals.memtable_hit_rate)} of the reads, which "
            "never reached the drive."
        )
    yield from _above_ceiling(steps, device)


def _above_ceiling(steps: Array, device: Device | None) -> Iterator[str]:
    """Without a device, the ceiling is that of the fastest class. A calibration is no ceiling."""
    ceiling = device if device and not device.calibrated else CLASSES["pcie5-tlc"]
    whose = ceiling.name if ceiling is device else "any drive class"
    for what, amounts, duration, limit, show in (
        (
            "read rate",
            steps["rows_read"],
            "read_duration_ms",
            ceiling.read_iops,
            lambda v: f"{show_number(v)} rows/s",
        ),
        (
            "read bandwidth",
            steps["read_bytes"],
            "read_duration_ms",
            ceiling.read_bandwidth,
            show_rate,
        ),
        (
            "write bandwidth",
            steps["written_bytes"],
            "write_duration_ms",
            ceiling.write_bandwidth,
            show_rate,
        ),
    ):
        rates = 1e3 * amounts / np.maximum(steps[duration], 1e-9)
        if limit and (above := int(np.count_nonzero(rates > limit))):
            yield (
                f"The {what} was above the ceiling of {whose} ({show(limit)}) in "
                f"{counted(above, 'step')}, "
                f"up to {show(rates.max())}: the page cache or a memtable served it, not the drive."
            )

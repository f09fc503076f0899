"""What a job asks of each host's drives."""

from dataclasses import replace
from typing import Any

from sim.layout.layout import Layout
from sim.model.job import JobRecords
from sim.model.sums import demand
from sim.model.timing import Timed
from sim.model.wear import wear, whole_drives
from sim.results.summary import HostTotals
from sim.steps import RecordRange
from sim.support.ratios import ratio
from sim.support.units import MS_PER_DAY
from sim.totals import Totals


def host_wear(
    layout: Layout,
    job: JobRecords,
    worn: RecordRange | None,
    step_ms: float,
    measured_amplification: float | None = None,
) -> tuple[list[float | None], Totals]:
    """The bytes of rows that each host writes in a day, and the wear of the busiest's drives."""
    stack, hardware = layout.stack, layout.hardware
    row_bytes, drive_bytes = [0.0] * hardware.hosts, [0.0] * hardware.hosts
    for cache, io, counts in zip(layout.caches, layout.ios, job.counts, strict=True):
        written = worn.mean(counts.records["rows_written"]) * cache.row_bytes if worn else 0
        row_bytes[hardware.host_of(cache.rank)] += written
        drive_bytes[hardware.host_of(cache.rank)] += written * io.write_amplification
    per_day = [each * MS_PER_DAY / step_ms if worn else None for each in row_bytes]
    busiest = drive_bytes.index(max(drive_bytes))
    if not (amplification := ratio(drive_bytes[busiest], row_bytes[busiest])):
        largest = max(layout.caches, key=stack.store_bytes, default=layout.widest)
        amplification = stack.io(largest, hardware.device).write_amplification
    drives, amplification = layout.drives_in_use, round(amplification, 9)
    return per_day, wear(
        per_day[busiest], hardware.device, drives, amplification, measured_amplification
    )


def with_drives(
    hosts: list[HostTotals],
    bytes_per_day: list[float | None],
    drives: int,
    timed: Timed,
    scored: RecordRange,
    worn: RecordRange | None,
    step_ms: float,
) -> list[HostTotals]:
    busy_ms, queue_ms = timed.drive_busy_ms.tolist(), timed.drive_queue_ms.tolist()
    return [
        replace(
            host,
            drive_utilisation=ratio(busy_ms[at] / scored.steps, step_ms),
            written_bytes_per_day=bytes_per_day[at],
            drives_for_speed=whole_drives(queue_ms[at] / worn.steps * drives / step_ms)
            if worn
            else None,
        )
        for at, host in enumerate(hosts)
    ]


def drive_totals(
    hosts: list[HostTotals],
    capacity: int | None,
    timed: Timed,
    scored: RecordRange,
    worn: RecordRange | None,
    step_ms: float,
) -> Totals:
    """All hosts have the same drives, so the busiest one decides."""

    def most(name: str) -> Any:
        known = (value for host in hosts if (value := getattr(host, name)) is not None)
        return max(known, default=None)

    fills = ratio(most("store_bytes"), capacity) if worn else None
    utilisation, written = most("drive_utilisation"), timed.records["written_bytes"]
    totals = {
        "drive_utilisation": utilisation,
        "drive_headroom": None if utilisation is None else 1 - utilisation,
        "drives_for_speed": most("drives_for_speed"),
        "drives_for_capacity": None if fills is None else whole_drives(fills),
    }
    if step_ms:
        totals |= demand("reads_per_second", timed.drive_reads["rows"], 1e3 / step_ms, scored)
        totals |= demand("read_bytes_per_second", timed.drive_reads["bytes"], 1e3 / step_ms, scored)
        totals |= demand("written_bytes_per_second", written, 1e3 / step_ms, scored)
    if worn:
        totals |= demand("written_bytes_per_day", written, MS_PER_DAY / step_ms, worn)
    return totals

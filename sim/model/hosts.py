"""What a job asks of each host's drives."""

from collections import defaultdict
from typing import Any

from sim.config.setup import Setup
from sim.model.job import JobRecords
from sim.model.step_index import RecordRange
from sim.model.sums import demand
from sim.model.timing import Timed
from sim.model.wear import wear, whole_drives
from sim.support.ratios import ratio
from sim.support.units import MS_PER_DAY
from sim.totals import Totals


def drive_totals(
    setup: Setup,
    job: JobRecords,
    hosts: list[Totals],
    timed: Timed,
    scored: RecordRange,
    worn: RecordRange | None,
    measured_amplification: float | None,
) -> Totals:
    """Fills in each host's figures. All have the same drives, so the busiest one decides."""
    step_ms = setup.step_time_ms
    totals: Totals = {}
    for name, amounts in {
        "reads_per_second": timed.drive_reads["rows"],
        "read_bytes_per_second": timed.drive_reads["bytes"],
        "written_bytes_per_second": timed.steps["written_bytes"],
    }.items():
        totals |= demand(name, amounts, 1e3 / step_ms, scored) if step_ms else {}
    if worn:
        amounts = timed.steps["written_bytes"]
        totals |= demand("written_bytes_per_day", amounts, MS_PER_DAY / step_ms, worn)
    row_bytes: defaultdict[int, float] = defaultdict(float)
    drive_bytes: defaultdict[int, float] = defaultdict(float)
    for cache, each in zip(setup.caches, job.counts, strict=True):
        written = worn.mean(each.records["rows_written"]) * cache.row_bytes if worn else 0
        row_bytes[cache.rank // setup.ranks_per_host] += written
        drive_bytes[cache.rank // setup.ranks_per_host] += (
            written * setup.io(cache).write_amplification
        )
    for number, host in enumerate(hosts):
        host["drive_utilisation"] = ratio(
            float(timed.drive_busy_ms[number]) / scored.steps, step_ms
        )
        if worn:
            host["written_bytes_per_day"] = row_bytes[number] * MS_PER_DAY / step_ms
            queued_ms = float(timed.drive_queue_ms[number]) / worn.steps
            host["drives_for_speed"] = whole_drives(queued_ms * setup.drives / step_ms)

    def most(name: str) -> Any:
        return max((host[name] for host in hosts if host[name] is not None), default=None)

    busiest = max(range(len(hosts)), key=drive_bytes.__getitem__)
    largest = max(setup.caches, key=setup.store_bytes, default=setup.widest)
    amplification = (
        ratio(drive_bytes[busiest], row_bytes[busiest]) or setup.io(largest).write_amplification
    )
    fills = ratio(most("store_bytes"), setup.device.capacity) if worn else None
    utilisation = most("drive_utilisation")
    return (
        totals
        | wear(
            hosts[busiest]["written_bytes_per_day"],
            setup.device,
            setup.drives_in_use,
            round(amplification, 9),
            measured_amplification,
        )
        | {
            "drive_utilisation": utilisation,
            "drive_headroom": None if utilisation is None else 1 - utilisation,
            "drives_for_speed": most("drives_for_speed"),
            "drives_for_capacity": None if fills is None else whole_drives(fills),
        }
    )

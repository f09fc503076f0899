"""Whether other programs disturbed a measurement."""

import time

import psutil

# The kernel's own work for our IO counts as another program's, and stays below this.
_BUSY_CORES = 0.4
# The machine's time is counted in ticks of 10 ms, which a short measurement cannot average out.
_LEAST_SECONDS = 0.1


class OthersCpu:
    """What other programs, and a hypervisor's other guests, take of the machine from now on.

    `children_seconds` is the CPU time so far of the processes that work for this one.
    """

    def __init__(self, children_seconds: float = 0) -> None:
        self._started, self._seconds = time.monotonic(), _so_far() - children_seconds

    def cores_if_many(self, children_seconds: float = 0) -> float | None:
        seconds = _so_far() - children_seconds - self._seconds
        cores = seconds / (time.monotonic() - self._started)
        return round(cores, 2) if cores > _BUSY_CORES and seconds > _LEAST_SECONDS else None


def _so_far() -> float:
    machine = psutil.cpu_times()._asdict()
    working = sum(machine.get(kind, 0) for kind in ("user", "nice", "system", "steal"))
    return float(working - time.process_time())

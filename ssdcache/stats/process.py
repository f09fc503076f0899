"""What the operating system says of a process, as our metrics."""

import psutil

HAS_DEVICE_COUNTERS = hasattr(psutil.Process, "io_counters")


def process_counters(process: psutil.Process) -> dict[str, float]:
    if not HAS_DEVICE_COUNTERS:
        return {}
    io = process.io_counters()
    return {"device_read_bytes": io.read_bytes, "device_written_bytes": io.write_bytes}


def process_gauges(process: psutil.Process) -> dict[str, float]:
    return {"rss_bytes": process.memory_info().rss}

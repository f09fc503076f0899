"""The one clock behind every measured time."""

import time


def now_ms() -> float:
    return time.perf_counter() * 1e3

"""What `demo` replays, and what it suggests trying next."""

from typing import Any

from sim.options import GenerateOptions
from sim.traces.formats.sheet import Sheet
from sim.traces.synthetic.workloads import workload_of

_HEIGHTS, _SKEW = "2000000,500000,50000,2000", 1.3
_WORKLOAD = f"--table-rows {_HEIGHTS} --skew {_SKEW} --steps 600"
TRY_NEXT = [
    f"ssdcache generate --out trace.parquet {_WORKLOAD}",
    "ssdcache simulate trace.parquet --policy fbgemm,lru,s3fifo --cache 5%,20%   # which policy?",
    "ssdcache tune trace.parquet --ssd-life 5y --step-time 5ms --job-length 24h  # what L1?",
    "ssdcache inspect YOUR_TRACE                                                 # read rightly?",
]


def demo_trace(seed: int | None) -> Sheet:
    options = GenerateOptions(table_rows=_HEIGHTS, skew=_SKEW, steps=120, batch_size=768, seed=seed)
    return workload_of(options).sheet()


def with_demo_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    """A cache that settles well within the trace, and a warm-up that leaves its filling out."""
    size = {} if "load_factor" in flags else {"cache": "30%"}
    return size | {"warmup": 20} | flags

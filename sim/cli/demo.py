"""What `demo` replays, and what it suggests trying next."""

import sys
from subprocess import DEVNULL, Popen
from typing import Any

from sim import api
from sim.cli.precompile import rows_are_compiled
from sim.options import GenerateOptions
from sim.support.progress import Progress
from sim.traces.formats.sheet import Sheet
from sim.traces.synthetic.workloads import workload_of
from sim.traces.trace import Trace

_HEIGHTS, _SKEW = "2000000,500000,50000,2000", 1.3
# One table of 191 GiB fits no GPU, so that tune has a real choice to make.
TRY_NEXT = [
    "ssdcache generate --out trace.parquet --table-rows 400000000,500000 "
    f"--skew {_SKEW} --steps 600",
    "# What hardware does TorchRec need for these 191 GiB of tables?",
    "ssdcache tune trace.parquet --stack torchrec-ssd --efficiency 0.95 --step-time 5ms "
    "--job-length 24h",
    "# Which scheme is fastest? The first run compiles them all, for about a minute.",
    "ssdcache compare trace.parquet --cache 10% --step-time 0.5ms",
    "ssdcache inspect trace.parquet    # or a trace of your own: how is it read?",
    "# To train on this cache, replace PyTorch's: from ssdcache.torch import EmbeddingBag",
]


def demo_trace(seed: int | None) -> Sheet:
    options = GenerateOptions(table_rows=_HEIGHTS, skew=_SKEW, steps=120, batch_size=768, seed=seed)
    return workload_of(options).sheet()


def prepared_demo(seed: int | None, progress: Progress) -> Trace:
    """A first run is mostly compilation, of which this gives a part to a second core."""
    if rows_are_compiled():
        return api.read_trace(demo_trace(seed), progress=progress)
    command = [sys.executable, "-P", "-m", "sim.cli.precompile"]
    with Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL) as helper:
        try:
            trace = api.read_trace(demo_trace(seed), progress=progress)
            progress("Compiling", 0, None)
            api.simulate(trace, **with_demo_defaults({}))
        finally:
            helper.kill()  # it must not disturb the replay, which compiles whatever is left
    return trace


def with_demo_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    """A cache that settles well within the trace, and a warm-up that leaves its filling out."""
    size = {} if "load_factor" in flags else {"cache": "30%"}
    return size | {"warmup": 20} | flags

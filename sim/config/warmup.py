"""Which steps count."""

from collections.abc import Iterator

from sim.support.units import counted


def first_scored(steps: int, warmup: int, skipped: int = 0) -> int:
    """A run too short to trim is left whole."""
    return skipped + warmup if skipped + warmup < steps else skipped


def warmup_warnings(steps: int, warmup: int, skipped: int = 0) -> Iterator[str]:
    if first_scored(steps, warmup, skipped) < skipped + warmup:
        length = counted(warmup, "step")
        yield f"The run is too short to drop a warm-up of {length}, so it is left whole."

"""Which steps count."""


def first_scored(steps: int, warmup: int, skipped: int = 0) -> int:
    """A run too short to trim is left whole."""
    return skipped + warmup if skipped + warmup < steps else skipped

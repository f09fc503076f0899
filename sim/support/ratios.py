"""Ratios that are null where there is nothing to divide by."""


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def complement(part: float, whole: float) -> float | None:
    return 1 - part / whole if whole else None

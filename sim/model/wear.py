"""How fast drives wear out, and how many a host needs. docs/models.md gives the formulas."""

import math
from typing import Any

from sim.config.device import Device

DAYS_PER_YEAR = 365


def wear(
    bytes_per_day: float | None,
    device: Device,
    drives: int,
    amplification: float,
    measured_amplification: float | None,
) -> dict[str, Any]:
    """`bytes_per_day` is the rows that the busiest host writes, or None if that is not known."""
    middle = measured_amplification or amplification
    # The amplification is RocksDB's alone, since a drive's rating allows for the drive's own.
    # The upper end that a calibrated profile may have stands for the latter.
    least = min(device.write_amplification_low or middle, middle)
    most = middle if device.calibrated else max(device.write_amplification_high or middle, middle)
    if measured_amplification:
        least = most = middle
    calibrated = device.write_amplification_measured and middle == device.write_amplification
    measured = bool(measured_amplification or calibrated)
    figures: dict[str, Any] = dict.fromkeys(
        ["dwpd", "ssd_life_days", "ssd_life_days_low", "ssd_life_days_high", "drives_for_endurance"]
    )
    figures["wear_factors"] = {
        "write_amplification": _factor(middle, measured),
        "write_amplification_low": _factor(least, False),
        "write_amplification_high": _factor(most, False),
        "capacity_bytes": _factor(device.capacity, False),
        "rated_dwpd": _factor(device.dwpd, False),
        "warranty_years": _factor(device.warranty_years, False),
    }
    if bytes_per_day is None or not (device.capacity and drives):
        return figures
    fills_per_day = bytes_per_day / (device.capacity * drives)
    figures["dwpd"] = fills_per_day * middle
    if device.dwpd:
        figures["drives_for_endurance"] = whole_drives(figures["dwpd"] * drives / device.dwpd)
    if device.dwpd and device.warranty_years and bytes_per_day:
        days = device.dwpd * device.warranty_years * DAYS_PER_YEAR / fills_per_day
        figures |= {
            "ssd_life_days": days / middle,
            "ssd_life_days_low": days / most,
            "ssd_life_days_high": days / least,
        }
    return figures


def whole_drives(needed: float) -> int:
    return max(math.ceil(needed - 1e-9), 1)


def _factor(value: float | None, measured: bool) -> dict[str, Any]:
    return {"value": value, "basis": "measured" if measured else "assumed"}

"""Drives: the built-in classes, and profiles in TOML."""

import json
import math
import os
import tomllib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from sim.support.files import read_settings
from sim.support.units import parse_bytes
from ssdcache.errors import InputError

DEFAULT_CLASS = "pcie4-tlc"
RATED = "drive rating, best case"
MEASURED = "RocksDB measured on this host"
LOGGED = "costs measured in a job's log"
_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Device:
    """A limit that is None does not bind. Sizes are in bytes, and bandwidths in bytes a second."""

    name: str
    read_iops: float | None = None
    read_latency_us: float = 0
    serial_read_us: float = 0  # a read with no other in flight, where `read_iops` is with several
    read_threads: int | None = None  # how many those were
    queue_depth: float | None = None
    read_bandwidth: int | None = None
    write_bandwidth: int | None = None
    link_bandwidth: int | None = None  # of the profile's host, as the default of --link
    block_size: int | None = None
    capacity: int | None = None
    dwpd: float | None = None
    warranty_years: float | None = None
    write_amplification: float | None = None
    write_amplification_low: float | None = None
    write_amplification_high: float | None = None
    write_amplification_measured: bool = False
    host_step_us: float = 0
    host_row_us: float = 0
    host_read_us: float = 0
    host_read_bandwidth: int | None = None
    host_write_us: float = 0
    host_write_bandwidth: int | None = None
    busy_read_factor: float = 1
    row_bytes: int | None = None  # that the times of reads were measured with
    calibrated: bool = False
    busy_cores: float | None = None  # that other programs kept busy during the calibration
    measured: str = ""  # the keys that `diagnose` took from a job's log
    note: str = ""

    @property
    def is_class(self) -> bool:
        return self.name in CLASSES

    @property
    def basis(self) -> str:
        return (LOGGED if self.measured else MEASURED) if self.calibrated else RATED

    @property
    def link_basis(self) -> str:
        return LOGGED if "link_bandwidth" in self.measured else "link bandwidth"

    def read_us_at(self, depth: int) -> float:
        """The time for each read, with that many in flight."""
        if not (self.calibrated and self.read_iops):
            return self.read_latency_us / depth
        # Measured with one thread and with several: a part that threads divide, and one that stays.
        threads, shared_us = self.read_threads or 8, 1e6 / self.read_iops
        serial_us = self.serial_read_us or shared_us * threads
        divided_us = min(max(serial_us - shared_us, 0) * threads / max(threads - 1, 1), serial_us)
        return serial_us - divided_us + divided_us / depth

    def profile(self) -> dict[str, Any]:
        """What a TOML file would say to give this device."""
        changed = {f.name: getattr(self, f.name) for f in fields(self)[1:]}
        units = {key: "B/s" if key.endswith("bandwidth") else "B" for key in _SIZES}
        return {
            key: f"{value}{units[key]}" if key in units else value
            for key, value in changed.items()
            if value != getattr(Device, key)
        }

    def to_toml(self) -> str:
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in self.profile().items())
        return f"format = {_FORMAT}\n{''.join(lines)}"


_SIZES = {f.name for f in fields(Device) if f.name.endswith(("bandwidth", "size", "capacity"))}
_MAY_BE_ZERO = {f.name for f in fields(Device) if f.name.endswith("_us")}
_LIMITS = {"read_iops", "read_latency_us", "capacity"} | {
    f.name for f in fields(Device) if f.name.endswith("bandwidth") or f.name.startswith("host_")
}


def _rated(
    name: str, tb: float, iops: int, latency_us: int, gb_s: tuple[float, float], dwpd: float
) -> Device:
    return Device(
        name=name,
        read_iops=iops,
        read_latency_us=latency_us,
        read_bandwidth=round(gb_s[0] * 1e9),
        write_bandwidth=round(gb_s[1] * 1e9),
        block_size=4096,
        capacity=round(tb * 1e12),
        dwpd=dwpd,
        warranty_years=5,
        write_amplification_low=1,
    )


# Assumed figures for each kind of drive, rounded from vendors' "up to" ratings.
CLASSES = {
    device.name: device
    for device in (
        _rated("pcie4-tlc", 7.68, 1_000_000, 80, (7.0, 4.3), 1),
        _rated("pcie5-tlc", 7.68, 3_300_000, 60, (14, 10), 1),
        _rated("qlc", 61.44, 1_000_000, 110, (7.0, 3.3), 0.58),
        _rated("optane", 0.75, 550_000, 10, (2.4, 2.0), 30),
        _rated("sata", 3.84, 72_000, 110, (0.50, 0.49), 1.1),
    )
}


def find_device(name: str | os.PathLike[str]) -> Device:
    if str(name).lower() in CLASSES:
        return CLASSES[str(name).lower()]
    path = Path(name)
    if not path.is_file():
        raise InputError(f"--device {name} is neither a file nor one of {', '.join(CLASSES)}")
    try:
        entries = tomllib.loads(read_settings(path))
        if entries.pop("format", _FORMAT) != _FORMAT:
            raise InputError(f"this ssdcache reads format {_FORMAT} only; upgrade ssdcache")
        given = {key.lower(): _checked(key.lower(), value) for key, value in entries.items()}
        if not any(given.get(key) for key in _LIMITS):
            raise InputError(
                "it sets no limit, so the drive would be infinitely fast; add a line such as "
                f"`read_iops = 500_000`, or give one of {', '.join(CLASSES)}"
            )
        return Device(name=str(name), **given)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"device profile {path}: {error}") from error


def _checked(key: str, value: Any) -> Any:
    defaults = asdict(Device(name=""))
    del defaults["name"]
    if key not in defaults:
        raise InputError(f"unknown key {key!r}; the keys are {', '.join(defaults)}")
    if isinstance(defaults[key], bool | str):
        if type(value) is not type(defaults[key]):
            raise InputError(f"{key} must be {'text' if defaults[key] == '' else 'true or false'}")
        return value
    if key in _SIZES:
        per_second = key.endswith("bandwidth") and isinstance(value, str)
        value = parse_bytes(key, value.lower().removesuffix("/s") if per_second else value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"{key} must be a number, not {value!r}")
    if not 0 <= value < 1e24 or math.isnan(value) or (value < 1e-9 and key not in _MAY_BE_ZERO):
        raise InputError(f"{key} must be positive and finite, not {value}")
    return value

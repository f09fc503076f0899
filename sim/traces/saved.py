"""A prepared trace on disk: an uncompressed `.npz`, laid out in docs/formats.md."""

import json
import re
import struct
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from sim.options import ReadOptions
from sim.support.files import writing
from sim.traces.formats.archive import parse_npy, zip_members
from sim.traces.trace import Reading, Sample, Table, Trace
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import kernel

FORMAT = 3
_MANIFEST = "ssdcache-trace.json"
_ARRAYS = {"rows": "<u4", "counts": "<u4", "starts": "<i8", "keys": "<i8", "row_tables": "<u2"}
_SAMPLE_ARRAYS = {"step_lookups": "<i8", "step_rows": "<i8", "table_uses": "<i8"}
_SCALARS = ("samples", "skipped_lookups", "step_time_ms")
_OF_THE_JOB = ("world_size", "ranks_per_host", "optimizer", "sharding")
_ALIGNMENT = 64
_PIECE = 2**18  # of values: what the checksum has read is still cached when it is written
# A local header, zip64's extra field, and the header of the one that pads.
_FIXED_HEADER_BYTES = 30 + 20 + 4


def save_prepared(trace: Trace, path: Path) -> None:
    manifest = {
        "format": FORMAT,
        "sample": trace.sample and trace.rate,
        **{
            name: getattr(trace, name)
            for name in (*_SCALARS, *_OF_THE_JOB, "batch_size", "rebatched")
        },
        "tables": [{k: v for k, v in asdict(t).items() if v is not None} for t in trace.tables],
        "reading": asdict(trace.reading),
    }
    arrays = {name: np.asarray(getattr(trace, name), dtype) for name, dtype in _ARRAYS.items()}
    if trace.sample:
        arrays |= {name: getattr(trace.sample, name) for name in _SAMPLE_ARRAYS}
    if trace.raw_ids is not None:
        arrays["raw_ids"] = trace.raw_ids
    with writing(path) as draft, draft.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, indent=1))
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            padding = -(file.tell() + _FIXED_HEADER_BYTES + len(member.filename)) % _ALIGNMENT
            member.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as stream:
                header = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(stream, header)
                for start in range(0, len(array), _PIECE):
                    stream.write(np.ascontiguousarray(array[start : start + _PIECE]).data)


def is_prepared(path: Path) -> bool:
    """The manifest comes first, so its name is at a fixed place even in a file cut short."""
    with path.open("rb") as file:
        head = file.read(30 + len(_MANIFEST))
    return head.startswith(b"PK") and head.endswith(_MANIFEST.encode())


def open_prepared(path: Path) -> Trace:
    with path.open("rb") as file:
        members = zip_members(file)

    def arrays(dtypes: dict[str, str]) -> dict[str, Any]:
        return {
            name: parse_npy(members[f"{name}.npy"]).astype(dtype, casting="no", copy=False)
            for name, dtype in dtypes.items()
        }

    try:
        manifest = json.loads(members[_MANIFEST].tobytes())
        if manifest["format"] > FORMAT:
            raise InputError(
                f"it has format {manifest['format']}, and this ssdcache reads up to {FORMAT}; "
                "upgrade ssdcache"
            )
        origin = Reading(**manifest["reading"])
        trace = Trace(
            **arrays(_ARRAYS),
            sample=Sample(rate=float(manifest["sample"]), **arrays(_SAMPLE_ARRAYS))
            if manifest.get("sample") is not None
            else None,
            **arrays({"raw_ids": "<i8"} if "raw_ids.npy" in members else {}),
            batch_size=manifest.get("batch_size", origin.options.get("batch_size")),
            rebatched=manifest.get("rebatched", "batch_size" in origin.options),
            **{name: manifest.get(name) for name in _OF_THE_JOB},
            **{name: manifest[name] for name in _SCALARS},
            tables=[Table(**table) for table in manifest["tables"]],
            reading=Reading(
                format="prepared",
                files=[str(path)],
                left_out=origin.left_out,
                notes=[f"from {origin.format}", *origin.notes],
                warnings=list(filter(_still_applies, origin.warnings)),
            ),
        )
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"it is not a whole prepared trace ({error!r})") from error
    if not _consistent(trace):
        raise InputError("its arrays contradict each other")
    if "batch_size" not in manifest and not trace.batch_size and trace.samples:
        size, left_over = divmod(trace.samples, trace.steps)
        return replace(trace, batch_size=None if left_over else size)
    return trace


def _still_applies(warning: str) -> bool:
    """The flags for reading are refused now, so a warning that asks for one could never end."""
    flags = {option.flag for option in ReadOptions.declared.values()}
    return flags.isdisjoint(re.findall(r"--[a-z-]+", warning.replace("--no-", "--")))


def _consistent(trace: Trace) -> bool:
    """Kernels do not check bounds, so a file that another program wrote must be checked here."""
    arrays = [getattr(trace, name) for name in _ARRAYS]
    if any(array.ndim != 1 or not len(array) for array in arrays):
        return False
    if (sample := trace.sample) and not (
        0 < sample.rate < 1
        and sample.step_lookups.shape == sample.step_rows.shape == (trace.steps,)
        and sample.table_uses.shape == (len(trace.tables),)
    ):
        return False
    if trace.raw_ids is not None and trace.raw_ids.shape != trace.keys.shape:
        return False
    return bool(
        trace.starts[0] == 0
        and trace.starts[-1] == len(trace.rows) == len(trace.counts)
        and (trace.starts[1:] >= trace.starts[:-1]).all()
        and trace.rows.max() < len(trace.keys) == len(trace.row_tables)
        and trace.row_tables.max() < len(trace.tables)
        and not _repeats_a_row(trace.rows, trace.starts, np.zeros(len(trace.keys), np.uint32))
    )


@kernel
def _repeats_a_row(rows: Array, starts: Array, last_steps: Array) -> bool:
    repeats = False
    for step in range(1, len(starts)):
        for row in rows[starts[step - 1] : starts[step]]:
            repeats |= last_steps[row] == step
            last_steps[row] = step
    return repeats

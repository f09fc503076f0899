"""Files that are not read: each is refused by its name, with advice."""

import re
from pathlib import Path

import numpy as np

from sim.traces.formats.files import open_bytes
from ssdcache.errors import InputError

_POINTER = b"version https://git-lfs."
_EXPORT = "save its ID columns as Parquet or CSV"
_UNPACK = "unpack it, and name the trace's own files"
_TFRECORD = "TFRecord", f"parse it with tf.data.TFRecordDataset, and {_EXPORT}"
_PICKLE = "a Python pickle", f"load it in Python, and {_EXPORT}"
# Marks that no trace begins with by chance.
_FOREIGN = {
    rb"\x89HDF\r\n": ("HDF5", "load it with h5py, and save its ID arrays with numpy.savez"),
    rb"MATLAB \d\.\d MAT-file": ("a MATLAB file", "save its ID arrays with numpy.savez"),
    rb"Obj\x01.{1,4}avro": ("Avro", _EXPORT),
    rb"SQLite format 3\0": ("an SQLite database", _EXPORT),
    rb"\xd0\xcf\x11\xe0\xa1\xb1": ("an Excel workbook", "save the sheet as CSV"),
    rb".{257}ustar(\x0000|  \0)": ("a tar archive", _UNPACK),
    rb"7z\xbc\xaf\x27\x1c": ("a 7-Zip archive", _UNPACK),
    rb"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
}
# Weaker marks, which tell only among files that no reader claims.
_BINARY = {
    rb".{4}\0{4}\{\s*\"": ("safetensors", "load it, and save its ID arrays with numpy.savez"),
    rb".{3}\0{5}.{4}[\n\x12]": _TFRECORD,
    rb"\x80[\x02-\x05]": _PICKLE,
}
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19]")
_WIDE_TEXT = {
    "utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff",
    "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-16-le": rb"([\t\n\r -~]\0)+$",
    "utf-16-be": rb"(\0[\t\n\r -~])+$",
}
# A line of FBGEMM's reporter or of ours.
_STATISTICS = (
    rb"\[Batch #\d+\]\[TBE:",
    rb"steps \d+-\d+[^:\n]{0,80}: (ssd_tbe\.prefetch\.|hit_rate=|\w+=[^\n]{0,200}unique_indices=)",
)
# A trainer may print much else before the first, but that has words, which few traces have.
_WORDS, _FIRST_BYTES, _WORDY_BYTES = re.compile(rb" (?<=[A-Za-z]{2} )[A-Za-z]{2}"), 2**16, 2**22


def refuse_pointer(path: Path) -> None:
    """A pointer keeps its file's name, so this must come before any unpacking."""
    with path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise InputError(
                "it is a Git LFS pointer, and not the data; run `git lfs pull` in its repository"
            )


def refuse_foreign(head: bytes) -> None:
    _refuse_marked(head, _FOREIGN)


def refuse_log(path: Path) -> None:
    with open_bytes(path) as file:
        head = file.read(_FIRST_BYTES)
        head += file.read(_WORDY_BYTES if _WORDS.search(head) else 0)
    if any(re.search(line, head) for line in _STATISTICS):
        raise InputError(
            "it is the log of a cache's statistics, and not a trace of IDs; give it to "
            "`ssdcache diagnose`"
        )


def refuse_binary(path: Path, head: bytes, encoding: str | None) -> None:
    """For a file that would be read as text."""
    is_wide = (encoding or "").replace("_", "-").startswith(("utf-16", "utf-32"))
    # Hive separates fields with control characters, and exports leave a zero byte after a text.
    is_garbled = _CONTROL.search(head) and "\ufffd" in head.decode(errors="replace")[:-1]
    if is_wide or not (head.count(0) > len(head) // 16 or (is_garbled and not encoding)):
        return
    if ".tfrec" in path.name.lower():
        raise _refusal(*_TFRECORD)
    _refuse_marked(head, _BINARY)
    refuse_wide_text(head)
    raise InputError(
        "it is binary data of an unknown kind; if it is in a format that ssdcache reads, name "
        f"that with --format. {bare_ids_advice(path, head)}"
    )


def bare_ids_advice(path: Path, head: bytes) -> str:
    """In the right type, IDs are smallest. Hashes fill any type, and are most often int64."""
    sizes = {}
    for dtype in map(np.dtype, ("<i8", ">i8", "<i4", ">i4")):
        values = np.frombuffer(head, dtype, len(head) // dtype.itemsize).astype(float)
        if (most := np.abs(values).max(initial=0)) < 2 ** (8 * dtype.itemsize - 2):
            sizes[dtype.str] = most
    kind = min(sizes, key=sizes.__getitem__, default="<i8")
    return (
        f"If it is bare IDs, as {'big' if '>' in kind else 'little'}-endian int{8 * int(kind[2])}, "
        f"convert it with numpy.save('trace.npy', numpy.fromfile({str(path)!r}, {kind!r}))"
    )


def refuse_wide_text(head: bytes) -> None:
    for name, mark in _WIDE_TEXT.items():
        if re.match(mark, head[:32]):
            raise InputError(f"it seems to be {name.upper()} text; give --encoding {name}")


def _refuse_marked(head: bytes, kinds: dict[bytes, tuple[str, str]]) -> None:
    for mark, kind in kinds.items():
        if re.match(mark, head, re.DOTALL):
            raise _refusal(*kind)


def _refusal(kind: str, way_forward: str) -> InputError:
    return InputError(f"it is {kind}, which ssdcache does not read; {way_forward}")

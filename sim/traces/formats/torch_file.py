"""Reads what `torch.save` wrote, without PyTorch and without running anything that it names."""

import io
import math
import pickle
import pickletools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sim.support.mapping import map_file
from sim.traces.formats.archive import open_seekable, zip_members
from ssdcache.arrays import Array
from ssdcache.errors import InputError

MAX_PICKLE_BYTES = 2**22
_MAX_OPCODES = 2**17
_LEGACY_START = b"\x80\x02\x8a\x0a"
_STORAGES = {
    "LongStorage": "i8",
    "IntStorage": "i4",
    "ShortStorage": "i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
    "DoubleStorage": "f8",
    "FloatStorage": "f4",
    "HalfStorage": "f2",
    # numpy has no bfloat16. Its bits are read as integers, which no other storage holds.
    "BFloat16Storage": "u2",
    "UntypedStorage": "u1",
}
# Newer types have no storage of their own: the tensor names them, over untyped bytes.
_DTYPES = {"uint16": "u2", "uint32": "u4", "uint64": "u8"}
_BFLOAT16 = np.dtype(np.float32, metadata={"exact_up_to": 2**8})
_DAMAGE = (pickle.PickleError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_SAVE_PLAINLY = (
    "only plain tensors are read, and no code is run. Save a dict of tensors, such as the keys, "
    "values and lengths of a KeyedJaggedTensor"
)


class _Storage(NamedTuple):
    key: str
    element: str
    elements: int


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: str | None = None  # where it is not the storage's


def load_torch_file(path: Path) -> Any:
    """A tensor, or a tuple, list or dict of them, with numpy arrays in their places."""
    try:
        with open_seekable(path) as file:
            legacy = file.read(len(_LEGACY_START)) == _LEGACY_START
            content, view = _legacy(map_file(file)) if legacy else _zipped(zip_members(file))
        if isinstance(content, _Tensor):
            return view(content)
        if isinstance(content, dict):
            return {
                k: view(item) if isinstance(item, _Tensor) else item for k, item in content.items()
            }
        if isinstance(content, tuple | list):
            return [view(item) if isinstance(item, _Tensor) else None for item in content]
        return content
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"it is not a whole torch file ({error!r:.200})") from error


def _zipped(members: dict[str, Array]) -> tuple[Any, Callable[[_Tensor], Array]]:
    files = {name.partition("/")[2]: raw for name, raw in members.items()}
    big = "byteorder" in files and files["byteorder"][:3].tobytes() == b"big"
    content = _Unpickler(_first_pickle(files["data.pkl"])).load()
    return content, lambda own: _view(own, files[f"data/{own.storage.key}"], ">" if big else "<")


def _legacy(raw: Array) -> tuple[Any, Callable[[_Tensor], Array]]:
    """Five pickles, the last two the object and its storages' keys; then each storage, sized."""
    loaded = []
    storages: dict[str, _Storage] = {}
    for _ in range(5):
        data = _first_pickle(raw)
        unpickler = _Unpickler(data)
        loaded.append(unpickler.load())
        storages |= unpickler.storages
        raw = raw[len(data) :]
    contents = {}
    for key in loaded[4]:
        elements = int.from_bytes(raw[:8].tobytes(), "little")
        size = elements * np.dtype(storages[key].element).itemsize
        contents[key], raw = raw[8 : 8 + size], raw[8 + size :]
    return loaded[3], lambda tensor: _view(tensor, contents[tensor.storage.key], "<")


def _first_pickle(raw: Array) -> bytes:
    """Checked before it is loaded: the unpickler would allocate whatever sizes it claims."""
    data = raw[:MAX_PICKLE_BYTES].tobytes()
    try:
        for count, (opcode, argument, position) in enumerate(pickletools.genops(data)):
            if count > _MAX_OPCODES or (opcode.name.endswith("PUT") and argument > _MAX_OPCODES):  # type: ignore[operator]
                break
            # Shared references can make a small pickle a huge tuple, which hashing would walk.
            if opcode.name in ("BUILD", "DUP", "ADDITEMS", "FROZENSET") or opcode.proto > 4:
                raise InputError(f"it holds objects; {_SAVE_PLAINLY}")
            if opcode.name == "STOP":
                return data[: (position or 0) + 1]
    except ValueError as error:
        if isinstance(error, InputError) or len(data) < MAX_PICKLE_BYTES:
            raise
    raise InputError(
        f"its pickle is over the limit of {MAX_PICKLE_BYTES:,} bytes or {_MAX_OPCODES:,} operations"
    )


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *fields: _Tensor(*fields[:4])
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: {}
        if (module, name) == ("torch._utils", "_rebuild_tensor_v3"):
            return lambda *fields: _Tensor(*fields[:4])._replace(element=fields[6])
        if module in ("torch", "torch.storage") and name in _STORAGES | _DTYPES:
            return (_STORAGES | _DTYPES)[name]
        raise InputError(f"it refers to {module}.{name}; {_SAVE_PLAINLY}")

    def persistent_load(self, pid: Any) -> _Storage:
        _, element, key, _, elements = pid[:5]
        if not (
            isinstance(key, str) and isinstance(element, str) and element in _STORAGES.values()
        ):
            raise InputError("it has a storage of an unknown kind")
        return self.storages.setdefault(key, _Storage(key, element, elements))


def _view(tensor: _Tensor, raw: Array, order: str) -> Array:
    storage = tensor.storage
    if tensor.element not in (None, *_DTYPES.values()):
        raise InputError("a tensor has elements of an unknown type")
    element = np.dtype(order + (tensor.element or storage.element))
    numbers = (storage.elements, tensor.offset, *tensor.shape, *tensor.strides)
    if not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise InputError("a tensor has a negative size, offset or stride")
    if len(raw) != storage.elements * np.dtype(storage.element).itemsize:
        raise InputError(f"storage {storage.key} is not the size that the file states")
    elements = raw.view(element)
    # A stride of 0 could otherwise make a few bytes into any number of elements.
    if math.prod(tensor.shape) > max(len(elements), 2**20):
        raise InputError("a tensor has more elements than its storage")
    strides = [stride * element.itemsize for stride in tensor.strides]
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True))
    if math.prod(tensor.shape) and tensor.offset + reach >= len(elements):
        raise InputError("a tensor reaches outside its storage")
    first = elements[tensor.offset :]
    view = np.lib.stride_tricks.as_strided(first, tensor.shape, strides, writeable=False)
    if storage.element == _STORAGES["BFloat16Storage"]:
        return np.asarray(np.left_shift(view, 16, dtype=np.uint32)).view(_BFLOAT16)
    return view

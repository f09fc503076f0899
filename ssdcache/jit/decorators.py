"""How this project compiles with numba.

Kernels never allocate: their callers hand in every array. That lets them run without reference
counting, whose atomic operations would otherwise dominate loops over named tuples of arrays.
"""

import functools
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from ssdcache.jit.compilers import HelperCompiler, KernelCompiler

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# A helper counts references if its caller does, which would otherwise release views it never held.
INLINED = {
    **_OPTIONS,
    "forceinline": True,
    "no_cpython_wrapper": True,
    "pipeline_class": HelperCompiler,
}
# A kernel may call helpers from its own folder and from these folders only.
_HELPER_FOLDERS = ("jit", "rows", "planner")


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """Machine code that cannot be saved or loaded, as on a full disk, is compiled again."""

    def _guard_against_spurious_io_errors(self) -> AbstractContextManager[None]:
        return suppress(Exception)


def kernel(function: _Function) -> _Function:
    """Compile on first call, release the GIL, and keep the machine code on disk."""
    # Numba misses edits to helpers, and after a failed write may pair a new index with old code.
    # Its cache files are named after the function, so this suffix retires them on any edit.
    function.__qualname__ += f"_{_checksum(Path(function.__code__.co_filename).parent):08x}"
    compiled = njit(nogil=True, _nrt=False, pipeline_class=KernelCompiler, **_OPTIONS)(function)
    with suppress(RuntimeError):  # neither the package's folder nor the user's can be written
        compiled._cache = _OptionalCache(function)
    return cast(_Function, compiled)


def inline(function: _Function) -> _Function:
    """A helper that kernels inline. It stays callable as plain Python."""
    return cast(_Function, register_jitable(**INLINED)(function))


def compiling_on_this_thread() -> bool:
    """If so, waiting for another thread could be waiting for ever: only one compiles at a time."""
    return bool(global_compiler_lock.is_locked())


@functools.cache
def _checksum(own_folder: Path) -> int:
    return zlib.crc32(
        b"".join(map(Path.read_bytes, sorted(own_folder.glob("*.py")))), _helpers_checksum()
    )


@functools.cache
def _helpers_checksum() -> int:
    library = Path(__file__).parents[1]
    files = (file for folder in _HELPER_FOLDERS for file in (library / folder).rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in sorted(files)))

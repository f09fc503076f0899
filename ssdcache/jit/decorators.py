"""How this project compiles with numba.

Kernels never allocate: their callers hand in every array. That lets them run without reference
counting, whose atomic operations would otherwise dominate loops over named tuples of arrays.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache, NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from ssdcache.jit.compilers import HelperCompiler, KernelCompiler
from ssdcache.jit.sources import source_checksum

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# A helper counts references if its caller does, which would otherwise release views it never held.
INLINED = {
    **_OPTIONS,
    "forceinline": True,
    "no_cpython_wrapper": True,
    "pipeline_class": HelperCompiler,
}
# In the name of a user's class. We cannot know all that its code depends on.
UNCACHED = "not_on_disk"


class _DiskCache(NullCache):  # type: ignore[misc]
    """One of numba's caches for each signature, named after all the source that it depends on.

    Numba itself misses edits to helpers, and after a failed or a concurrent write may pair an
    index with the wrong code. Code that cannot be saved or loaded is compiled again.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._checksum = source_checksum(Path(function.__code__.co_filename))

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            return self._of(signature).load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if UNCACHED not in str(signature):
            with suppress(Exception):
                self._of(signature).save_overload(signature, compiled)

    def _of(self, signature: Any) -> Any:
        """The types of our tuples, such as policies, have their own checksums in their names."""
        named = FunctionType(self._function.__code__, {}, closure=self._function.__closure__)
        named.__qualname__ += f"_{zlib.crc32(str(signature).encode(), self._checksum):08x}"
        return FunctionCache(named)


def kernel(function: _Function) -> _Function:
    """Compile on first call, release the GIL, and keep the machine code on disk."""
    compiled = njit(nogil=True, _nrt=False, pipeline_class=KernelCompiler, **_OPTIONS)(function)
    compiled._cache = _DiskCache(function)
    return cast(_Function, compiled)


def inline(function: _Function) -> _Function:
    """A helper that kernels inline. It stays callable as plain Python."""
    return cast(_Function, register_jitable(**INLINED)(function))


def compiling_on_this_thread() -> bool:
    """If so, waiting for another thread could be waiting for ever: only one compiles at a time."""
    return bool(global_compiler_lock.is_locked())

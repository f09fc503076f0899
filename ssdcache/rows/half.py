"""16-bit floats for kernels: fp16 as a uint16, and bf16 as an int16. float32 is left alone."""

from typing import Any

import numpy as np

from ssdcache.jit.decorators import inline

_REBIAS = (127 - 15) << 23  # between the two formats' exponents
_INFINITY = 0x7C00
_NAN = 0x7E00
_SMALLEST_NORMAL = 0x0400
_SUBNORMAL_STEP = np.float32(2.0**-24)


@inline
def widen(element: Any) -> Any:
    if isinstance(element, np.float32):
        return element
    if isinstance(element, np.int16):
        return np.int32(np.int32(element) << 16).view(np.float32)
    magnitude = np.int32(element & 0x7FFF)
    bits = (magnitude << 13) + (2 * _REBIAS if magnitude >= _INFINITY else _REBIAS)
    value = np.int32(bits).view(np.float32)
    if magnitude < _SMALLEST_NORMAL:
        value = np.float32(magnitude) * _SUBNORMAL_STEP
    return -value if element & 0x8000 else value


@inline
def narrow(value: Any, noise: Any, like: Any) -> Any:
    """`value` as an element like `like`, rounded up or down in proportion to how near each is.

    `noise` is 32 random bits. A value that 16 bits hold exactly is never moved.
    """
    if isinstance(like, np.float32):
        return np.float32(value)
    bits = np.float32(value).view(np.uint32)
    magnitude = bits & 0x7FFFFFFF
    if isinstance(like, np.int16):
        # Noise must not turn a NaN into another value.
        nudged = np.int64(bits) + np.int64(noise >> 16)
        return np.int16((np.int64(bits) | 0x400000 if magnitude > 0x7F800000 else nudged) >> 16)
    if magnitude > 0x7F800000:
        half = _NAN
    elif magnitude - _REBIAS >= _SMALLEST_NORMAL << 13:
        half = min((magnitude - _REBIAS + (noise >> 19)) >> 13, _INFINITY)
    else:
        half = (np.int32(abs(value) * np.float32(2.0**44)) + (noise >> 12)) >> 20
    return np.uint16(half | (bits >> 16) & 0x8000)


@inline
def load_float(elements: Any, at: int) -> Any:
    """An optimizer's state is always float32, so in a 16-bit row a value spans two elements."""
    if isinstance(elements[0], np.float32):
        return elements[at]
    low, high = np.uint16(elements[2 * at]), np.uint16(elements[2 * at + 1])
    return np.uint32(low | np.uint32(high) << 16).view(np.float32)


@inline
def store_float(elements: Any, at: int, value: Any) -> None:
    if isinstance(elements[0], np.float32):
        elements[at] = value
    else:
        bits = np.float32(value).view(np.uint32)
        elements[2 * at], elements[2 * at + 1] = bits & 0xFFFF, bits >> 16

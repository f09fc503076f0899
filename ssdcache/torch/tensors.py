"""From tensors, on any device, to the arrays that the library takes."""

import mmap
from typing import Any

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.errors import InputError


def host_integers(name: str, tensor: object) -> Array:
    plain = _plain(name, tensor)
    if plain.is_floating_point() or plain.is_complex() or plain.dtype == torch.bool:
        raise InputError(f"{name} must be integers, not {plain.dtype}")
    return plain.numpy(force=True)


def host_floats(name: str, tensor: object) -> Array:
    plain = _plain(name, tensor)
    if not plain.is_floating_point():
        raise InputError(f"{name} must be floating point, not {plain.dtype}")
    return plain.detach().to("cpu", torch.float32).numpy()


def piece_of(weights: Any, rows: slice) -> Array:
    """Of a tensor, an array, a memory map or whatever else can be sliced."""
    if (
        isinstance(weights, np.memmap)
        and weights.mode == "r"
        and isinstance(weights.base, mmap.mmap)
    ):
        # Or the earlier pieces would count as this process's memory, until the system ran short.
        weights.base.madvise(mmap.MADV_DONTNEED)
    piece = weights[rows]
    return host_floats("weights", piece) if torch.is_tensor(piece) else np.asarray(piece)


def _plain(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided:
        raise InputError(f"{name} cannot be a nested, sparse or meta tensor")
    return tensor

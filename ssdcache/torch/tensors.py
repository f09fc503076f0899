"""From tensors, on any device, to the arrays that the library takes."""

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


def _plain(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided:
        raise InputError(f"{name} cannot be a nested, sparse or meta tensor")
    return tensor

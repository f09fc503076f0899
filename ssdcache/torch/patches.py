"""Two functions of PyTorch's that offer no hook, wrapped once the first module needs them."""

from functools import cache, wraps
from typing import Any

import torch

from ssdcache.checks import finite_number
from ssdcache.errors import InputError
from ssdcache.rows.regions import normal
from ssdcache.torch import fused
from ssdcache.torch.weight import Weight


@cache
def watch_loss_scaling() -> None:
    """A fused update happens inside `backward`, where nothing else tells of a loss's scale."""
    original = torch.amp.GradScaler.scale

    @wraps(original)
    def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            if scaler.is_enabled() and torch.is_tensor(loss) and loss.requires_grad:
                loss.register_hook(lambda _: fused.note_scaler(scaler))  # type: ignore[no-untyped-call]
        return scaled

    torch.amp.GradScaler.scale = scale  # type: ignore[method-assign,assignment]


@cache
def draw_truncated_normals() -> None:
    """PyTorch draws them again and again over the whole tensor, until all lie in the range."""
    original = torch.nn.init._no_grad_trunc_normal_

    @wraps(original)
    def draw(
        tensor: Any, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> Any:
        if not isinstance(tensor, Weight):
            return original(tensor, mean, std, a, b, generator)
        mean, std = finite_number("mean", mean), finite_number("std", std)
        law = normal(mean, std)
        low, high = max(a, law.low), min(b, law.high)
        if not (std > 0 and low < high and low < mean + 4 * std and mean - 4 * std < high):
            raise InputError("trunc_normal_ needs a range that comes within 4 std of the mean")
        return tensor.draw_(law._replace(low=low, high=high), generator)

    torch.nn.init._no_grad_trunc_normal_ = draw

"""The registry of stacks. Each module names its class `STACK`, and is imported when first used."""

from importlib import import_module
from typing import TYPE_CHECKING

from ssdcache.checks import one_of

if TYPE_CHECKING:
    from sim.config.stacks.stack import Stack

STACKS = {
    "ssdcache": "this library",
    "torchrec-ssd": "TorchRec's key_value kernel, on SSD",
    "torchrec-uvm": "its fused_uvm_caching kernel, in host memory",
}


def find_stack(name: str) -> "type[Stack]":
    module = one_of("--stack", name, STACKS).replace("-", "_")
    stack: type[Stack] = import_module(f"{__name__}.{module}").STACK
    return stack

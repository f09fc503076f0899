"""PyTorch modules whose rows live in a store. Only this package imports PyTorch."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ssdcache.imports import import_extra, lazy_exports

import_extra("torch", "torch", ImportError)

from ssdcache.torch.embedding import Embedding, EmbeddingBag  # noqa: E402
from ssdcache.torch.snapshots import Snapshot, list_snapshots, prune_snapshots  # noqa: E402

if TYPE_CHECKING:
    from ssdcache.torch.collection import EmbeddingBagCollection

__all__ = ["Embedding", "EmbeddingBag", "Snapshot", "list_snapshots", "prune_snapshots"]
if find_spec("torchrec"):
    __all__ += ["EmbeddingBagCollection"]
__getattr__ = lazy_exports(__name__, EmbeddingBagCollection="collection")

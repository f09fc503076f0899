"""PyTorch modules whose rows live in a store. Only this package imports PyTorch."""

from typing import TYPE_CHECKING

from ssdcache.imports import import_extra, lazy_exports

import_extra("torch", "torch", ImportError)

from ssdcache.torch.embedding import Embedding, EmbeddingBag  # noqa: E402
from ssdcache.torch.snapshots import Snapshot, list_snapshots, prune_snapshots  # noqa: E402

if TYPE_CHECKING:
    from ssdcache.torch.collection import EmbeddingBagCollection as EmbeddingBagCollection

# The collection needs TorchRec, which `import *` must not.
__all__ = ["Embedding", "EmbeddingBag", "Snapshot", "list_snapshots", "prune_snapshots"]
__getattr__ = lazy_exports(__name__, EmbeddingBagCollection="collection")

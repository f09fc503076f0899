"""PyTorch modules whose rows live in a store. Only this package imports PyTorch."""

from ssdcache.imports import import_extra

import_extra("torch", "torch", ImportError)

from ssdcache.torch.collection import EmbeddingBagCollection  # noqa: E402
from ssdcache.torch.embedding import Embedding, EmbeddingBag  # noqa: E402

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection"]

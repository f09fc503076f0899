"""LRU miss curves in one pass."""

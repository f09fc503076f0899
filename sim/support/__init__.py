"""Small helpers that know nothing of caches or traces."""

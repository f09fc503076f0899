"""From a setup to its caches: which tables each has, on which rank, and how many rows."""

"""Puts results into words. Nothing here counts, predicts or searches."""

"""Searches for the least that would meet a target: a size, more hardware, or another setting."""

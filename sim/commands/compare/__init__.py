"""Runs every scheme at equal memory, and ranks them."""

"""Counts and scores setups, on local threads or on a cluster."""

"""Exact counters: the planner alone, on local threads or on a cluster."""

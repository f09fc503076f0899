"""Exact counters: the planner alone, with no rows and no IO."""

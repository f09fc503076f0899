"""Turns a step into reads, victims and writes. Nothing here touches row data or IO."""

"""From options to plain values: what a run is given, before any cache is laid out."""

"""From options to resolved setups."""

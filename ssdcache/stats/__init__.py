"""Per-step statistics: what is measured, how, and who hears of it."""

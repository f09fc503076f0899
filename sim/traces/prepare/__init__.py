"""From a reader's columns to numbered, deduplicated steps."""

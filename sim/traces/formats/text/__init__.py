"""Text: its layout is found here, and DuckDB or Arrow parses it."""

"""Text: its layout is found here, and DuckDB parses it."""

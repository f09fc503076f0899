"""Generated traces."""

"""The running cache: its steps, its background thread, and the moving of rows."""

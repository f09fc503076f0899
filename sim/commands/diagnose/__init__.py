"""From the log of a running job to what it waits for."""

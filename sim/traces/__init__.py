"""From files as their owners hold them to a prepared `Trace`."""

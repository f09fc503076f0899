"""The `ssdcache` command. It only parses, calls `sim.api` and prints."""

"""From counters to milliseconds, bytes and days. Everything here is a prediction."""

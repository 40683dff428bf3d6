"""A day of every model's latency, minute by minute, beside what happened to it."""

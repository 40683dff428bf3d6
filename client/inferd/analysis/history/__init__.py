"""The daemon's always-on record of its calls, and the slow periods that it shows."""

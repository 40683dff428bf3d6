"""Calls that reach an engine through the daemon, and not by a client's own lane."""

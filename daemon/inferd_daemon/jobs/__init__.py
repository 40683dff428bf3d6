"""Calls that are kept on disk until they have run."""

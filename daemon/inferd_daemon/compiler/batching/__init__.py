"""Deciding whether a model's calls may be run together: only if no row can affect another."""

"""Jobs: calls that are stored on disk until they have run."""

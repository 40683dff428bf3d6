"""Models: their files, their compiled forms, and the names that they are served under."""

"""inferd."""

"""State that callers keep in the engine from one call to the next."""

"""Text models: tokenizing in the daemon, ordinary calls to an engine, and pooling."""

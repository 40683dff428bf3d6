"""The daemon's side of an engine: keeping it alive, commanding it, and lanes into it."""

"""Pure functions over trace files and models. Nothing here needs a daemon."""

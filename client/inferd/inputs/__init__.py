"""A model's inputs, read from files or made at random, and its outputs, written to files."""

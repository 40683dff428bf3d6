"""The always-on record of every model's calls, step by step, beside what happened to it."""

"""The engine's part of the always-on history: where each call's time went, and sampled runs."""

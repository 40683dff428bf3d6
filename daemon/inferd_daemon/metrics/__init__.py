"""The daemon's figures, for Prometheus."""

"""The ways in. Each checks who is calling, and translates to the daemon's own terms."""

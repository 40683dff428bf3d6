"""The daemon's side of its children: starting them, commanding them and keeping them alive."""

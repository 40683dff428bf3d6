"""How values and calls travel. Shared by the client, the daemon and the engine."""

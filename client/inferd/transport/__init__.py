"""How a call reaches the daemon or an engine: addresses, connections, the pool and retries."""

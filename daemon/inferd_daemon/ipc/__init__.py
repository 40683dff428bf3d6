"""How the daemon starts its children, and everything that passes between them."""

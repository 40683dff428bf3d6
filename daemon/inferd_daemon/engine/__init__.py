"""What runs in an engine: the child process that owns one device and every warm model on it."""

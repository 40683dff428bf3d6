"""Recording calls for the sinks that want them."""

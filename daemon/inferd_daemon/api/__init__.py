"""The gRPC servicers. Each translates a request, calls what lies below, and translates back."""

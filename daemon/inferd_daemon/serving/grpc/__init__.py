"""The gRPC server, and the services of inferd's own API."""

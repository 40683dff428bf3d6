"""Stubs generated from protos/inferd/v1 by `make protos`."""

"""Stubs generated from `proto/` by `make proto`, and the transport settings of both ends."""

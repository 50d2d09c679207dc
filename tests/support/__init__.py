"""Tiny checkpoints, oracles and drivers that the tests share."""

"""Reads checkpoints and adapters, and builds the target from them."""

"""Trains an EAGLE-3 draft on the target's own answers."""

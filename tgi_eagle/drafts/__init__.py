"""Draft networks and their checkpoints."""

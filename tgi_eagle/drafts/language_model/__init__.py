"""Drafts that need no training: a 4-bit copy of the target, or a smaller model."""

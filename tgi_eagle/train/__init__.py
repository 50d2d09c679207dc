"""Captures a target's hidden states, and trains drafts on them."""

"""Sequences, scheduling, sampling, stopping and the step loop."""

"""Starts real processes for the integration tests."""

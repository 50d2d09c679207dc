"""Speculation: drafters propose trees, and the target walks down them."""

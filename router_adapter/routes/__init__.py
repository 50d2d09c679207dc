"""The HTTP routes, one module a dialect."""

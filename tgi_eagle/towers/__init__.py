"""Vision towers, on a backend's operations."""

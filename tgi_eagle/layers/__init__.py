"""The decoder that every model family shares."""

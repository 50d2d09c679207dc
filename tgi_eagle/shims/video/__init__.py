"""Each family's video processor. A video's tiles go through the same tower as an image's."""

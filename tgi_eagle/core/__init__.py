"""Values that every layer shares: the step, trees, the cache pool and keyed noise."""

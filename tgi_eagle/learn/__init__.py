"""Learning a draft from the traffic that a shard serves."""

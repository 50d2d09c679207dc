"""A TGI shard that answers text and image prompts sooner with an EAGLE-3 draft."""

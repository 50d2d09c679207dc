"""`tgi-eagle verify`: answers against transformers, and the diagnosis of a foreign draft."""

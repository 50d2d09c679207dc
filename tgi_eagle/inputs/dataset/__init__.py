"""Reads files of chats, for training, verifying, benchmarks and batch jobs."""

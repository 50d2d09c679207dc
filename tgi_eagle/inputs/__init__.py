"""Chats, images and text, from what users send to the prompts that a model reads."""

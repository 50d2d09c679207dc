"""Prompts and drawn pictures to train a draft on, for a user who brings no data."""

from tgi_eagle.train.starter.questions import questions_about_any_picture
from tgi_eagle.train.starter.rows import write_starter_rows

__all__ = ["questions_about_any_picture", "write_starter_rows"]

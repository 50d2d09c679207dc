"""The choices of a training run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TrainSettings:
    max_new_tokens: int = 160  # of each answer that the target writes
    draft_vocab_size: int = 6144
    image_rows: Literal["placeholder", "vision"] = "placeholder"
    unroll_steps: int = 3
    epochs: int = 6
    learning_rate: float = 2e-3
    batch_tokens: int = 1024  # answer tokens an update
    seed: int = 0

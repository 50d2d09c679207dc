"""What a shard reports of its learning."""

from dataclasses import dataclass
from typing import Literal

# "waiting" is for more traffic, and "paused" for an idle processor. A learner that has ended
# is "stopped" until it is started again.
LearnerState = Literal["waiting", "training", "paused", "stopped"]


@dataclass(frozen=True)
class LearningStatus:
    state: LearnerState = "waiting"
    stored_answers: int = 0
    stored_tokens: int = 0  # of those answers
    stored_bytes: int = 0
    dropped_answers: int = 0  # that could not be written
    learnt_tokens: int = 0  # the answer tokens behind the learnt draft; 0 if there is none
    held_out_tokens_per_step: float = 0.0  # of that draft
    candidates: int = 0  # judged since the shard started
    promotions: int = 0  # those that were faster than the draft that was serving

"""Shares a time limit between answering and learning, by what a token costs in each."""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tgi_eagle.core.deadline import NEVER, Deadline
from tgi_eagle.drafts.config import EMBEDDINGS, HEAD, DraftConfig
from tgi_eagle.drafts.kinds.dspark import MARKOV_TABLE
from tgi_eagle.loading.target import Target
from tgi_eagle.train.mixed_precision import mixed_precision_pays
from tgi_eagle.train.settings import MOST_TIMED_EPOCHS, TrainSettings

# Each further epoch teaches less than a new answer would. So the best number of them grows with
# the ratio of an answer's cost to an epoch's, about as its square root, from this at a ratio of 1.
_EPOCHS_AT_EQUAL_COST = 3
_LEAST_SHARE, _MOST_SHARE = 0.15, 0.6  # of the time, for answering
_GRACE_SHARE = 0.05  # of the time, for the answers under way to end in
_SLOWNESS = 2  # of an update, against its matrix products alone
_MUON_ITERATIONS = 5


class LearningCost(NamedTuple):
    seconds: float  # for one answer token and epoch
    most_epochs: int


@dataclass
class Budget:
    """Says when to stop answering. The capture keeps its counts up to date."""

    deadline: Deadline = NEVER  # of the whole run
    learning: LearningCost | None = None
    started: float = field(default_factory=time.monotonic)
    tokens: int = 0  # of this rank's new answers, those under way included
    earlier_tokens: float = 0.0  # this rank's share of those that were there already
    tower_seconds: float = 0.0  # on a CPU

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def answering_seconds(self) -> float:
        """From the start. Beyond them, more answers would leave too few epochs."""
        total = self.deadline.at - self.started
        if total == math.inf or not self.tokens or self.learning is None:
            return total * _MOST_SHARE
        ratio = self.elapsed / self.tokens / self.learning.seconds
        epochs = min(_EPOCHS_AT_EQUAL_COST * math.sqrt(ratio), self.learning.most_epochs)
        share = min(max(ratio / (ratio + epochs), _LEAST_SHARE), _MOST_SHARE)
        return share * max(0.0, total - self.earlier_tokens * epochs * self.learning.seconds)

    @property
    def is_spent(self) -> bool:
        """No further answer should begin."""
        return self.elapsed >= self.answering_seconds

    @property
    def is_overdrawn(self) -> bool:
        """The answers under way should be cut short."""
        grace = _GRACE_SHARE * (self.deadline.at - self.started)
        return self.elapsed >= self.answering_seconds + grace


def estimate_learning_cost(
    target: Target, config: DraftConfig, settings: TrainSettings, is_online: bool
) -> LearningCost:
    """From its multiplications. An error of a factor of two changes the draft little."""
    matrices = [
        sorted(shape)
        for name, shape in config.tensor_shapes().items()
        if len(shape) == 2 and name not in (EMBEDDINGS, MARKOV_TABLE) and not name.endswith(HEAD)
    ]
    spec = target.spec
    weights = sum(map(math.prod, matrices)) + config.draft_vocab_size * spec.hidden_size
    passes = getattr(config, "block_size", settings.unroll_steps)
    products = 3.0 * passes * weights  # one forward, two backward
    orthogonalising = sum(2 * short**2 * long + short**3 for short, long in matrices)
    products += _MUON_ITERATIONS * orthogonalising / settings.batch_tokens
    if is_online:  # the target runs again, on a prompt that is taken to be as long as its answer
        layer = spec.hidden_size * (3 * spec.hidden_size + 3 * spec.intermediate_size)
        products += 2 * len(spec.layers) * layer
    device = target.backend.device
    is_mixed = settings.mixed_precision is not False and mixed_precision_pays(device)
    dtype = torch.bfloat16 if is_mixed else torch.float32
    seconds = _SLOWNESS * products * _time_multiply_add(spec.hidden_size, dtype, device)
    return LearningCost(seconds, settings.epochs or MOST_TIMED_EPOCHS)


def _time_multiply_add(width: int, dtype: torch.dtype, device: torch.device) -> float:
    rows, outputs = 1024, min(width, 1024) if device.type == "cpu" else width
    left = torch.ones(rows, width, dtype=dtype, device=device)
    right = torch.ones(width, outputs, dtype=dtype, device=device)

    def timed() -> float:
        started = time.perf_counter()
        (left @ right)[0, 0].item()  # it waits for a GPU
        return time.perf_counter() - started

    return min(timed() for _ in range(4)) / (rows * width * outputs)

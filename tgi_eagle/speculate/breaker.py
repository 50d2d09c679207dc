"""A circuit breaker for the draft: a failure ends one request's drafting, and several pause all."""

import logging

from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.drafter import SequenceData

logger = logging.getLogger(__name__)


class CircuitBreaker:
    def __init__(self, failures: int = 0) -> None:
        self.failures = failures
        # Hashes of the prompts that failed since the last good tree. A request's choices, its
        # retries and its recomputation after a preemption so count once.
        self._failed_prompts: set[int] = set()
        self._step_had_tree = False
        self._paused_steps = 0

    @property
    def is_paused(self) -> bool:
        return self._paused_steps > 0

    def record_tree(self) -> None:
        self._step_had_tree = True

    def record_failure(self, sequence: SequenceData, error: Exception) -> None:
        logger.error("The draft failed, so a request goes on without it", exc_info=error)
        sequence.draft.is_stale = True
        self.failures += 1
        if not self.is_paused:
            self._failed_prompts.add(hash(tuple(sequence.prompt.tokens)))

    def end_step(self) -> None:
        if self.is_paused:
            self._paused_steps -= 1
        elif self._step_had_tree:
            self._failed_prompts.clear()
        elif len(self._failed_prompts) >= tuning.FAILED_REQUESTS_TO_PAUSE:
            logger.error("The draft keeps failing, and pauses for %d steps", tuning.PAUSE_STEPS)
            self._failed_prompts.clear()
            self._paused_steps = tuning.PAUSE_STEPS
        self._step_had_tree = False

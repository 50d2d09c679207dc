"""The commit observer, which sees the target's states for what it serves, and its guard."""

import logging
from typing import Protocol

from torch import Tensor

from tgi_eagle.engine.sequence import Sequence

logger = logging.getLogger(__name__)


class CommitObserver(Protocol):
    """It is called on the engine's thread, and only for requests with `store`."""

    aux_layer_ids: tuple[int, ...]

    def on_commit(self, sequence: Sequence, start: int, aux: Tensor) -> None:
        """`aux` is `[tokens, aux layers * hidden_size]`, from the logical position `start` on.

        It sees every token but an answer's last, which never runs. `start` goes back after a
        preemption, and skips what the prefix cache held. `aux` may be a view of a whole step's
        states: it stays valid, and must not be changed. On a GPU it is not yet computed.
        """

    def on_end(self, sequence: Sequence) -> None:
        """It has left the engine: finished, failed (`error`) or aborted (no `finish_reason`)."""


class GuardedObserver:
    """An observer's failure costs no request. It sees no more of that one but its end."""

    def __init__(self, observer: CommitObserver | None) -> None:
        self.aux_layer_ids = () if observer is None else tuple(observer.aux_layer_ids)
        self._observer = observer
        self._lost: set[Sequence] = set()
        self._failures = 0

    def wants(self, sequence: Sequence) -> bool:
        return self._observer is not None and sequence.request.store and sequence not in self._lost

    def on_commit(self, sequence: Sequence, start: int, aux: Tensor) -> None:
        assert self._observer is not None
        try:
            self._observer.on_commit(sequence, start, aux)
        except Exception as error:
            self.give_up(sequence, error)

    def give_up(self, sequence: Sequence, error: Exception) -> None:
        self._lost.add(sequence)
        self._log(error)

    def on_end(self, sequence: Sequence) -> None:
        self._lost.discard(sequence)
        if self._observer is not None and sequence.request.store:
            try:
                self._observer.on_end(sequence)
            except Exception as error:
                self._log(error)

    def _log(self, error: Exception) -> None:
        self._failures += 1
        if self._failures.bit_count() == 1:  # or a lasting fault would flood the log
            logger.error(
                "A request's states were not kept (%d so far)", self._failures, exc_info=error
            )

"""Keeps the aux states of the tokens that an engine commits."""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.loading.target import Target

_KEPT_AFTER_THEIR_END = 4  # sequences, for the next questions about their pictures


class StateRecorder:
    """The prefix cache holds no states, so a reused prefix gets those of a sequence that has it."""

    def __init__(self, aux_layer_ids: tuple[int, ...]) -> None:
        self.aux_layer_ids = aux_layer_ids
        # By request id, consecutive [rows, aux layers * hidden_size] from position 0 on.
        self.states: dict[int, list[Tensor]] = {}
        self._rows: dict[Sequence, int] = {}  # how many each running one has
        self._ended: deque[tuple[Sequence, list[Tensor]]] = deque(maxlen=_KEPT_AFTER_THEIR_END)

    def on_commit(self, sequence: Sequence, start: int, aux: Tensor) -> None:
        own = self.states.setdefault(sequence.id, [])
        rows = self._rows.get(sequence, 0)
        if start < rows:  # it is recomputed after a preemption
            own[:] = _first_rows(own, start)
        elif start > rows:
            if (prefix := self._find_prefix(sequence, start)) is None:
                return
            own[:] = prefix
        own.append(aux)
        self._rows[sequence] = start + len(aux)

    def on_end(self, sequence: Sequence) -> None:
        """Its states stay until they are taken."""
        if self._rows.pop(sequence, 0):
            self._ended.append((sequence, self.states[sequence.id]))

    def take(self, request_id: int, target: Target, prompt: Prompt, answer: list[int]) -> Tensor:
        """`[tokens, aux layers * hidden_size]`. The target runs again if any are missing."""
        text = replace(prompt, tokens=prompt.tokens + answer)
        own = self.states.pop(request_id, [])
        if sum(map(len, own)) >= len(text.tokens):
            return torch.cat(own)[: len(text.tokens)]
        ((_, aux),) = hidden_states(target, [text], self.aux_layer_ids)
        return aux

    def _find_prefix(self, sequence: Sequence, rows: int) -> list[Tensor] | None:
        page = (rows - 1) // sequence.table.page_size
        wanted = sequence.page_hashes[page : page + 1]  # it covers all tokens and images so far
        if not wanted:
            return None
        running = [(other, self.states[other.id]) for other in self._rows]
        for other, states in [*running, *self._ended]:
            if other.page_hashes[page : page + 1] == wanted and sum(map(len, states)) >= rows:
                return _first_rows(states, rows)
        return None


def _first_rows(parts: list[Tensor], count: int) -> list[Tensor]:
    kept = []
    for part in parts:
        if count > 0:
            kept.append(part[:count])
        count -= len(part)
    return kept

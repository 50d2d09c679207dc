"""Hands the aux states of a step's accepted rows to the draft and to the observer."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.engine.observer import GuardedObserver
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.speculate.drafter import Committed
from tgi_eagle.speculate.head import SpeculativeHead


class AuxColumns(NamedTuple):
    """The aux states that a pass gives, and each reader's part of them."""

    layer_ids: tuple[int, ...]
    observed: slice
    drafted: slice

    @classmethod
    def of(cls, observed: tuple[int, ...], drafted: tuple[int, ...], hidden_size: int) -> Self:
        """A learnt draft reads the first of the observer's layers, which then come only once."""
        is_shared = observed[: len(drafted)] == drafted
        first = 0 if is_shared else len(observed) * hidden_size
        return cls(
            observed if is_shared else observed + drafted,
            observed=slice(0, len(observed) * hidden_size),
            drafted=slice(first, first + len(drafted) * hidden_size),
        )


class Accepted(NamedTuple):
    """One sequence's consecutive tokens in a pass."""

    sequence: Sequence
    start: int  # the logical position of the first
    rows: list[int]
    for_draft: bool  # the sequence may need the draft, which has not run ahead over these


def hand_on(
    accepted: list[Accepted],
    aux: Tensor,
    columns: AuxColumns,
    head: SpeculativeHead,
    observer: GuardedObserver,
    backend: Backend,
) -> None:
    """`aux` is `[rows, aux layers * hidden_size]`. It never waits for a GPU."""
    drafted = [item for item in accepted if item.for_draft and head.aux_layer_ids]
    observed = [item for item in accepted if observer.wants(item.sequence)]
    if not drafted and not observed:
        return
    try:
        states = _kept_states({item.sequence: item for item in drafted + observed}, aux, backend)
        committed = [
            Committed(sequence, start, _part(states[sequence], columns.drafted).contiguous())
            for sequence, start, _, _ in drafted
        ]
    except torch.OutOfMemoryError as error:
        head.give_up([item.sequence for item in drafted], error)
        for item in observed:
            observer.give_up(item.sequence, error)
        return
    for sequence, start, _, _ in observed:
        observer.on_commit(sequence, start, _part(states[sequence], columns.observed))
    head.extend(committed)


def _part(states: Tensor, columns: slice) -> Tensor:
    is_whole = columns.stop - columns.start == states.shape[1]
    return states if is_whole else states[:, columns]


def _kept_states(
    accepted: dict[Sequence, Accepted], aux: Tensor, backend: Backend
) -> dict[Sequence, Tensor]:
    """An answer's rows are copied: they may wait for the draft, and must not hold a prompt's."""
    states, answers = {}, {}
    for sequence, start, rows, _ in accepted.values():
        if start < len(sequence.prompt.tokens):
            states[sequence] = aux[rows[0] : rows[-1] + 1]
        else:
            answers[sequence] = rows
    if answers:
        taken = backend.take(aux, backend.indices([row for own in answers.values() for row in own]))
        parts = taken.split_with_sizes([len(rows) for rows in answers.values()])
        states.update(zip(answers, parts, strict=True))
    return states

"""The host's side of sampling on a GPU: the kernels' inputs, and what becomes of their choices.

Most sequences get a choice at every node within the step. The others' logits wait on the device,
since a grammar's mask and a watermark are known only once the tokens before them are.
"""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.cuda import transfer
from tgi_eagle.backends.cuda.kernels import sampling_layout as layout
from tgi_eagle.backends.cuda.kernels.sampling import sample
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.tree import ROOT
from tgi_eagle.engine.device_settings import DeviceSettings, Words
from tgi_eagle.engine.sampling import NO_TOKEN, Choice, Outcomes
from tgi_eagle.engine.sequence import Sequence

_DEFERRED = np.zeros(layout.SETTINGS, np.int64)
_DEFERRED[layout.IS_DEFERRED.value] = 1
_BOUNDS = slice(layout.BIASES_START.value, layout.HISTORY_END.value + 1)


def is_final(sequence: Sequence) -> bool:
    """Whether the device's choice at every node is the answer's token."""
    return sequence.sampler.grammar is None and not _is_chosen_on_host(sequence)


def sampling_inputs(sequences: list[Sequence], first_word: int) -> tuple[Words, Words]:
    """`settings` `[sequences, SETTINGS]`, and what is to stand at `first_word` of `history`."""
    return _pack([_settings(each) if is_final(each) else None for each in sequences], first_word)


def read_outcomes(
    sequences: list[Sequence],
    tree_sizes: list[int],
    choices: NDArray[np.float64],  # [rows, CHOICE_WIDTH]
    logits: Tensor,  # [rows, vocab_size], which must stay as they are until the tokens are emitted
    backend: Backend,
) -> list[Outcomes]:
    """For `Sequence.emit`. Each sequence's rows follow those of the one before."""
    outcomes: list[Outcomes] = []
    ready: list[_GrammarOutcomes] = []
    first = 0
    for sequence, size in zip(sequences, tree_sizes, strict=True):
        if _is_chosen_on_host(sequence):
            outcomes.append(_HostOutcomes(logits, first))
        elif (grammar := sequence.sampler.grammar) is None:
            outcomes.append(_FinalOutcomes(choices, first))
        else:
            outcomes.append(own := _GrammarOutcomes(sequence, logits, first, backend))
            if size and grammar.has_mask():
                ready.append(own)
        first += size
    _sample_masked(ready, ROOT, logits, backend)
    return outcomes


class _FinalOutcomes:
    def __init__(self, choices: NDArray[np.float64], first: int) -> None:
        self._choices, self._first = choices, first

    def __getitem__(self, node: int) -> Choice:
        return _as_choice(self._choices[self._first + node].tolist())


class _HostOutcomes:
    def __init__(self, logits: Tensor, first: int) -> None:
        self._logits, self._first = logits, first

    def __getitem__(self, node: int) -> Tensor:
        return self._logits[self._first + node].cpu()


class _GrammarOutcomes:
    """A node may be asked for only while its token is the sequence's newest."""

    def __init__(self, sequence: Sequence, logits: Tensor, first: int, backend: Backend) -> None:
        self.sequence, self.first = sequence, first
        self.choices: dict[int, Choice] = {}
        self.error: str | None = None  # the grammar's, which it tells only once
        self._logits, self._backend = logits, backend

    def __getitem__(self, node: int) -> Choice:
        if self.error is None and node not in self.choices:
            _sample_masked([self], node, self._logits, self._backend)
        if self.error is not None:
            raise RequestError(self.error)
        return self.choices[node]


def _sample_masked(
    outcomes: list[_GrammarOutcomes], node: int, logits: Tensor, backend: Backend
) -> None:
    """Chooses at this node of each tree, as if it were a root, with one upload and one read."""
    masked = []
    all_settings: list[DeviceSettings | None] = []
    for own in outcomes:
        assert own.sequence.sampler.grammar is not None
        try:
            bitmask = own.sequence.sampler.grammar.bitmask()
        except RequestError as error:
            own.error = str(error)
            continue
        masked.append(own)
        all_settings.append(settings := _settings(own.sequence))
        settings.set_bitmask(bitmask)
    if not masked:
        return
    by_row = [
        (own.first + node, own.sequence.tokens[-1], -1, owner, len(own.sequence.tokens) - 1)
        for owner, own in enumerate(masked)
    ]
    lines, history = _pack(all_settings, first_word=0)
    arrays = {"fields": np.array(by_row, np.int64).T, "lines": lines, "history": history}
    given = transfer.upload(arrays, backend.device)
    rows, tokens, parents, owners, positions = given["fields"]
    choices = sample(
        logits[rows], tokens, parents, owners, positions, given["lines"], given["history"]
    )
    for own, line in zip(masked, choices.tolist(), strict=True):
        own.choices[node] = _as_choice(line)


def _is_chosen_on_host(sequence: Sequence) -> bool:
    request = sequence.request
    return request.sampling.watermark is not None or request.top_n_tokens > layout.MAX_TOP_N


def _settings(sequence: Sequence) -> DeviceSettings:
    """Up to date with its tokens."""
    if sequence.device_settings is None:
        sequence.device_settings = DeviceSettings(
            sequence.request, sequence.min_tokens, sequence.vocab_size
        )
    sequence.device_settings.catch_up(sequence.tokens)
    return sequence.device_settings


def _pack(all_settings: list[DeviceSettings | None], first_word: int) -> tuple[Words, Words]:
    """None stands for a sequence whose rows the kernels are to leave alone."""
    lines = np.array([_DEFERRED if each is None else each.line for each in all_settings], np.int64)
    history: list[Words] = [np.empty(0, np.int64)]
    for owner, settings in enumerate(all_settings):
        if settings is not None and settings.has_history:
            parts = settings.history()
            bounds = list(accumulate(map(len, parts), initial=first_word))
            lines[owner, _BOUNDS], first_word = bounds, bounds[-1]
            history += parts
    return lines.reshape(-1, layout.SETTINGS), np.concatenate(history)


def _as_choice(line: list[float]) -> Choice:
    top = []
    for column in range(2, layout.CHOICE_WIDTH, 2):
        if line[column] == NO_TOKEN:
            break
        top.append((int(line[column]), line[column + 1]))
    return Choice(int(line[0]), line[1], top)

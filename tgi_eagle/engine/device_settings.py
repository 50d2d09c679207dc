"""One sequence's sampling settings and history, in the words that the GPU's kernels read."""

import math

import numpy as np
from numpy.typing import NDArray

from tgi_eagle.backends.cuda.kernels import sampling_layout as layout
from tgi_eagle.core.noise import seed_key
from tgi_eagle.engine.request import Request
from tgi_eagle.engine.sampling import MinTokens

Words = NDArray[np.int64]

_NO_WORDS: Words = np.empty(0, np.int64)
_COUNT_BITS: int = layout.COUNT_BITS.value
_LEAST_MASS = 1e-30  # float32 holds it, and the likeliest token alone has more


class DeviceSettings:
    def __init__(self, request: Request, min_tokens: MinTokens, vocab_size: int) -> None:
        params, prompt = request.sampling, request.prompt.tokens
        self._vocab_size = vocab_size
        self._length = len(prompt)  # of the tokens that are counted
        self._min_length = len(prompt) + min_tokens.length
        self._penalizes = params.reads_history
        self.line = _line(request, self._min_length, vocab_size)  # [SETTINGS], without its bounds
        self.has_history = bool(
            self._penalizes or params.logit_bias or min_tokens.length or request.grammar
        )

        self._biases = self._counts = self._stop_ids = self._bitmask = _NO_WORDS
        if params.logit_bias:
            biases = np.array(list(params.logit_bias.values()), np.float32).view(np.uint32)
            self._biases = np.array(list(params.logit_bias), np.int64) << 32 | biases
        if params.repetition_penalty != 1 or params.tgi_frequency_penalty:
            ids, counts = np.unique(np.array(prompt, np.int64), return_counts=True)
            self._counts = (ids << _COUNT_BITS | counts) << _COUNT_BITS
        if min_tokens.length:
            stop_ids = [token for token in min_tokens.stop_token_ids if token < vocab_size]
            self._stop_ids = np.array(stop_ids, np.int64)

    def catch_up(self, tokens: list[int]) -> None:
        """Counts the answer's new tokens. `tokens` begins with the prompt's."""
        if self._penalizes:
            for token in tokens[self._length :]:
                self._count(token)
        self._length = len(tokens)

    def set_bitmask(self, bitmask: bytearray) -> None:
        """The grammar's, for the next token."""
        size = 8 * math.ceil(self._vocab_size / 64)
        self._bitmask = np.frombuffer(bitmask[:size].ljust(size, b"\0"), np.int64)

    def history(self) -> tuple[Words, Words, Words, Words]:
        stop_ids = self._stop_ids if self._bars_stop_ids() else _NO_WORDS
        return self._biases, self._counts, stop_ids, self._bitmask

    def _count(self, token: int) -> None:
        word, counts = token << 2 * _COUNT_BITS, self._counts
        place = counts.searchsorted(word)
        if place == len(counts) or counts.item(place) >> 2 * _COUNT_BITS != token:
            self._counts = np.concatenate((counts[:place], (word,), counts[place:]))
        self._counts[place] += 1 << _COUNT_BITS | 1

    def _bars_stop_ids(self) -> bool:
        """Unless they are all that is left: a finished grammar allows only EOS."""
        if self._length >= self._min_length:
            return False
        if not len(self._bitmask):
            return len(self._stop_ids) < self._vocab_size
        bits = self._bitmask.view(np.uint8)
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little")
        return bool(np.count_nonzero(allowed) > np.count_nonzero(allowed[self._stop_ids]))


def _line(request: Request, min_length: int, vocab_size: int) -> Words:
    params = request.sampling
    line = np.zeros(layout.SETTINGS, np.int64)
    line[layout.SAMPLES] = params.samples
    line[layout.TRUNCATES] = params.truncates
    line[layout.PENALIZES] = params.reads_history
    line[layout.SEED_KEY] = seed_key(params.seed)
    line[layout.TOP_K] = params.top_k if params.top_k < vocab_size else 0
    line[layout.TOP_N] = request.top_n_tokens
    line[layout.MIN_LENGTH] = min_length
    floats = line.view(np.float64)
    floats[layout.INVERSE_TEMPERATURE] = 1 / params.temperature
    floats[layout.MAX_GAP] = abs(math.log(params.min_p)) if params.min_p else layout.ANY_GAP.value
    floats[layout.TOP_P] = max(params.top_p, _LEAST_MASS)
    floats[layout.TYPICAL_P] = max(params.typical_p, _LEAST_MASS)
    floats[layout.REPETITION_PENALTY] = params.repetition_penalty
    floats[layout.TGI_FREQUENCY_PENALTY] = params.tgi_frequency_penalty
    floats[layout.FREQUENCY_PENALTY] = params.frequency_penalty
    floats[layout.PRESENCE_PENALTY] = params.presence_penalty
    return line

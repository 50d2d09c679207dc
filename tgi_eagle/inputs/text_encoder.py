"""Tokenizes a prompt's text, with bounds on what a very long one can cost."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tgi_eagle.core.cancellation import raise_if_cancelled
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.semaphore import WeightedSemaphore

MAX_CHARACTERS = 2_000_000

_LONG_CHARACTERS = 65_536
_SLICE_CHARACTERS = 16_384
_TOKENS_PER_CUT = 64  # far more than cutting a text in two adds to its tokens


# The tokenizer frees the GIL, but needs up to 700 bytes for each character.
_characters_in_flight = WeightedSemaphore(MAX_CHARACTERS, exempt=_LONG_CHARACTERS)


class TextEncoder:
    """Safe across threads."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def encode(
        self,
        pieces: list[str],  # tokenized apart from each other
        add_special_tokens: bool,
        truncate: int | None,
        max_tokens: int | None,
    ) -> list[int]:
        characters = sum(map(len, pieces))
        is_truncated = truncate is not None and max_tokens is not None and truncate <= max_tokens
        if characters > _LONG_CHARACTERS and max_tokens is not None and not is_truncated:
            self._refuse_if_far_too_long("".join(pieces), max_tokens)
        with _characters_in_flight.hold(characters):
            return self._encode(pieces, add_special_tokens, truncate)

    def _encode(
        self, pieces: list[str], add_special_tokens: bool, truncate: int | None
    ) -> list[int]:
        tokens: list[int] = []
        for index, piece in enumerate(pieces):
            tokens += self._tokenize(piece, add_special_tokens and index == 0)
        if not tokens:
            raise RequestError("the prompt is empty")
        if max(tokens) >= self._vocab_size:
            unknown = self._tokenizer.convert_ids_to_tokens(max(tokens))
            raise RequestError(f"the model has no embedding for the token {unknown}")
        if truncate is not None and len(tokens) > truncate:
            if truncate > 1 and tokens[0] == self._tokenizer.bos_token_id:
                return tokens[:1] + tokens[1 - truncate :]
            return tokens[len(tokens) - truncate :]
        return tokens

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        raise_if_cancelled()
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return tokens

    def _refuse_if_far_too_long(self, text: str, max_tokens: int) -> None:
        """Reads only as far as it takes to be sure."""
        at_least = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            tokens = self._tokenize(text[start : start + _SLICE_CHARACTERS], False)
            at_least += len(tokens) - _TOKENS_PER_CUT
            if at_least > max_tokens:
                raise RequestError(
                    f"at least {at_least} prompt tokens exceed the limit of {max_tokens} "
                    "(--max-input-tokens)"
                )


def token_spans(
    tokenizer: Any, text: str, add_special_tokens: bool, tokens: list[int]
) -> NDArray[np.int64]:
    """`[tokens, 2]`: where each starts and stops in the text's UTF-8. Zero if they are not its."""
    spans = np.zeros((len(tokens), 2), np.int64)
    with _characters_in_flight.hold(len(text)):
        # Unlike `encode` and `offsets`, these calls let other threads run.
        (encoding,) = tokenizer.backend_tokenizer.encode_batch(
            [text], add_special_tokens=add_special_tokens
        )
        if encoding.ids == tokens:
            for index in range(len(tokens)):
                spans[index] = encoding.token_to_chars(index) or (0, 0)
        del encoding  # while its memory is still counted
    data = np.frombuffer(text.encode(), np.uint8)
    character_starts = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))
    return character_starts[spans]

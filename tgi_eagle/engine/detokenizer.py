"""Incremental detokenization: turns tokens into text as they arrive.

`tokenizers.decoders.DecodeStream` is not used: it raises on broken bytes under byte fallback,
cannot be flushed, and holds back whole characters that share a token with a partial one.
"""

from typing import Any

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 5  # enough for a tokenizer to decide on a leading space


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(
            {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}
        )

    def decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text


class IncrementalDetokenizer:
    """Yields each ordinary token's text, holding back a character until its last byte has come."""

    def __init__(self, vocabulary: Vocabulary, prompt_tokens: list[int]) -> None:
        self._decode = vocabulary.decode
        self._context = prompt_tokens[-_CONTEXT_TOKENS:]
        self._held: list[int] = []
        self._released = 0  # characters of the held tokens' text

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if text.endswith(_INCOMPLETE):
            whole = text.rstrip(_INCOMPLETE)[self._released :]
            self._released += len(whole)
            return whole
        return self._release(text)

    def flush(self) -> str:
        """Whatever is still held, with broken characters shown as such."""
        return self._release(self._held_text()) if self._held else ""

    def _held_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._held)
        # Decoders that replace a whole run of bytes when its end is broken rewrite the context.
        return after[len(before) :] if after.startswith(before) else self._decode(self._held)

    def _release(self, text: str) -> str:
        text = text[self._released :]
        self._context, self._held, self._released = self._held, [], 0
        return text

"""Holds an answer to a JSON schema, a regular expression or a Lark grammar, with llguidance."""

import math
import threading
import time
from concurrent.futures import Future
from functools import cached_property, lru_cache
from typing import Literal

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from torch import Tensor

from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.shims.target import Target

MAX_GRAMMAR_CHARACTERS = 1_000_000
MAX_GRAMMAR_SECONDS = 5.0  # to compile it, and again for any one token

Notation = Literal["json", "regex", "lark"]

_LIMITS = LLParserLimits(verbose_errors=False)
_MESSAGE_CHARACTERS = 300


class Constraint:
    """A grammar, and how far one answer has got in it."""

    def __init__(self, matcher: LLMatcher, eos_token_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._eos_token_ids)

    def masked(self, logits: Tensor) -> Tensor:
        """`[vocab_size]`, with minus infinity for each token that may not come next."""
        started = time.monotonic()
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())
        if time.monotonic() - started > MAX_GRAMMAR_SECONDS:
            raise _too_slow()
        return logits.masked_fill(allowed[: len(logits)] == 0, -math.inf)

    def advance(self, token: int) -> None:
        if token not in self._eos_token_ids and not self._matcher.consume_token(token):
            raise _unusable(self._matcher.get_error())


class GrammarCompiler:
    def __init__(self, target: Target) -> None:
        self._target = target
        # A request is read once to check it, and again for each of its choices.
        self.compile = lru_cache(maxsize=32)(self._compile)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        target = self._target
        try:
            return LLTokenizer(
                target.tokenizer.backend_tokenizer.to_str(),
                n_vocab=max(target.spec.vocab_size, len(target.tokenizer)),
                eos_token=sorted(target.eos_token_ids),
            )
        except ValueError as error:
            raise _unusable(f"this model's tokenizer is not supported: {error}") from error

    def _compile(self, notation: Notation, source: str) -> Constraint:
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise _unusable(f"it exceeds the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
        tokenizer, compiled = self._tokenizer, Future[LLMatcher]()

        def build() -> None:
            try:
                grammar = _translated(notation, source)
                compiled.set_result(LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS))
            except ValueError as error:
                compiled.set_exception(_unusable(str(error)))

        # A thread cannot be stopped, only left behind; llguidance's own limits then end it.
        threading.Thread(target=build, daemon=True).start()
        try:
            matcher = compiled.result(MAX_GRAMMAR_SECONDS)
        except TimeoutError:
            raise _too_slow() from None
        constraint = Constraint(matcher, self._target.eos_token_ids)
        constraint.masked(torch.zeros(1))  # some faults show only in the first mask
        return constraint


def _translated(notation: Notation, source: str) -> str:
    if notation == "json":
        # Fixed spacing: given the freedom, small models write whitespace until they run out.
        return LLMatcher.grammar_from_json_schema(
            source,
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
    if notation == "regex":  # as in TGI, \d, \w and \s stand for ASCII characters only
        source = f"start: /{regex_to_lark(source, 'dws')}/"
    return LLMatcher.grammar_from_lark(source)


def _unusable(cause: str) -> RequestError:
    cause = one_line(ValueError(cause))[:_MESSAGE_CHARACTERS]
    return RequestError(f"the grammar cannot be used: {cause}")


def _too_slow() -> RequestError:
    return _unusable(f"it takes longer than the limit of {MAX_GRAMMAR_SECONDS:g} seconds")

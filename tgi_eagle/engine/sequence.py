"""One request's state: its tokens, its answer so far, and why it stopped."""

import math
from collections.abc import Iterable
from itertools import count

from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.pages import PageTable
from tgi_eagle.engine.detokenizer import IncrementalDetokenizer, Vocabulary
from tgi_eagle.engine.request import FinishReason, Request, SpeculationStats, Token
from tgi_eagle.engine.sampling import Choice, MinTokens, Sampler
from tgi_eagle.speculate.drafter import Noise, SequenceData

_arrivals = count()


class Sequence:
    def __init__(
        self,
        request: Request,
        draft_nodes: int,
        backend: Backend,
        vocabulary: Vocabulary,
        eos_token_ids: frozenset[int],
    ) -> None:
        prompt, sampling = request.prompt, request.sampling
        self.request = request
        self.draft_nodes = draft_nodes
        self.arrival = next(_arrivals)
        noise = Noise(sampling.seed, sampling.temperature) if sampling.samples else None
        self.context = SequenceData(
            prompt, list(prompt.tokens), PageTable(backend.page_size), noise
        )
        self.cached = 0  # leading tokens whose keys and values the target holds
        self.page_keys: list[bytes] = []  # for the prefix cache
        self.published_pages = 0
        self.reused_prompt_tokens = 0
        self.prompt_logprobs: list[Choice] = []  # from the second token on, if asked for
        self.answer: list[Token] = []
        self.text = ""  # of the answer, without special tokens
        self.stats = SpeculationStats()
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self._vocabulary = vocabulary
        self._eos_token_ids = frozenset() if request.ignore_eos else eos_token_ids
        self.sampler = Sampler(
            sampling,
            prompt.tokens,
            request.top_n_tokens,
            request.grammar,
            backend.logits_ops,
            MinTokens(request.min_tokens, eos_token_ids | request.stop_token_ids),
        )
        self._stream = IncrementalDetokenizer(vocabulary, prompt.tokens)

    @property
    def uncached(self) -> int:
        return len(self.context.tokens) - self.cached

    @property
    def decoding(self) -> bool:
        """Whether all that the target has yet to run is the token that it chose last."""
        return bool(self.answer) and self.uncached == 1

    @property
    def remaining(self) -> int:
        return self.request.max_new_tokens - len(self.answer)

    @property
    def unscored_prompt(self) -> range:
        """The positions whose logits are still needed, to score the prompt's next token."""
        wanted = len(self.request.prompt.tokens) - 1 if self.request.prompt_logprobs else 0
        return range(len(self.prompt_logprobs), wanted)

    def scored_prompt(self) -> list[Token]:
        first = Choice(self.request.prompt.tokens[0], math.nan, [])
        return [self._alone(*choice) for choice in (first, *self.prompt_logprobs)]

    def score_prompt_token(self, logits: Tensor) -> None:
        """`[vocab_size]`, at the first of the unscored positions."""
        token = self.request.prompt.tokens[len(self.prompt_logprobs) + 1]
        logprobs = logits.log_softmax(0)
        top = logprobs.topk(min(self.request.prompt_top_n_tokens, len(logprobs)))
        likeliest = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        self.prompt_logprobs.append(Choice(token, float(logprobs[token]), likeliest))

    def fail(self, message: str) -> None:
        self.finish_reason, self.error = FinishReason.ERROR, message

    def emit(self, logits: Tensor | Choice) -> int | None:
        """Chooses the next token from `[vocab_size]`. Returns it, or None if the answer ends."""
        try:
            token, logprob, top = self.sampler.choose(logits)
        except RequestError as error:
            self.fail(str(error))
            return None
        self.context.tokens.append(token)

        special = self._is_left_out_of_text(token)
        text = self._vocabulary.decode([token]) if special else self._stream.push(token)
        self.finish_reason = self._reason_to_stop(token, text, special)
        rest = self._stream.flush() if self.finish_reason else ""
        self.text += rest if special else text + rest
        alternatives = tuple(self._alone(*candidate) for candidate in top)
        self.answer.append(
            Token(token, logprob, text if special else text + rest, special, alternatives)
        )
        return None if self.finish_reason else token

    def _is_left_out_of_text(self, token: int) -> bool:
        if token in self.request.stop_token_ids:
            return True
        is_special = token in self._vocabulary.special_ids
        return is_special and (self.request.skip_special_tokens or token in self._eos_token_ids)

    def _reason_to_stop(self, token: int, text: str, special: bool) -> FinishReason | None:
        request = self.request
        if token in self._eos_token_ids or token in request.stop_token_ids:
            return FinishReason.EOS_TOKEN
        for stop in request.stop_sequences if len(self.answer) >= request.min_tokens else ():
            # A stop sequence may begin in earlier tokens, and end in the middle of this one.
            recent = self.text[max(0, len(self.text) + 1 - len(stop)) :] + text
            if stop == text if special else stop in recent:
                return FinishReason.STOP_SEQUENCE
        return FinishReason.LENGTH if self.remaining == 1 else None

    def _alone(self, token: int, logprob: float, top: Iterable[tuple[int, float]] = ()) -> Token:
        text, special = self._vocabulary.decode([token]), token in self._vocabulary.special_ids
        return Token(token, logprob, text, special, tuple(self._alone(*each) for each in top))

"""One request's state: its tokens, its answer so far, and why it stopped."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor

from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.pages import PageTable
from tgi_eagle.engine.detokenizer import IncrementalDetokenizer, Vocabulary
from tgi_eagle.engine.request import (
    Completion,
    FinishReason,
    Request,
    SpeculationStats,
    StepOutput,
    Token,
)
from tgi_eagle.engine.sampling import MinTokens, Outcomes, Sampler
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Noise, SequenceData

if TYPE_CHECKING:
    from tgi_eagle.engine.device_settings import DeviceSettings  # it needs Triton


class Sequence(SequenceData):
    def __init__(
        self,
        request_id: int,
        request: Request,
        draft_nodes: int,
        target: Target,
        vocabulary: Vocabulary,
    ) -> None:
        prompt, sampling, backend = request.prompt, request.sampling, target.backend
        noise = Noise(sampling.seed, sampling.temperature) if sampling.samples else None
        table = PageTable(backend.page_size)
        super().__init__(prompt, list(prompt.tokens), table, noise, request.adapter)
        self.id = request_id
        self.request = request
        self.draft_nodes = draft_nodes
        # The KV cache manager writes these.
        self.num_computed_tokens = 0  # leading tokens whose keys and values the target holds
        self.num_published_pages = 0
        self.page_hashes: list[bytes] = []
        self.reused_prompt_tokens = 0

        self.scored_prompt: list[Token] = []  # so far, if it is asked for
        self.answer: list[Token] = []
        self.logits: list[Tensor] = []  # if they are asked for
        self.text = ""  # of the answer, without special tokens
        self.stats = SpeculationStats()
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.awaits_grammar = False  # its mask came too late for the last step
        self.vocab_size = target.spec.vocab_size
        self.min_tokens = MinTokens(
            request.min_tokens, target.eos_token_ids | request.stop_token_ids
        )
        self.device_settings: DeviceSettings | None = None  # from its first step on a GPU
        self.sampler = Sampler(
            sampling,
            prompt.tokens,
            top_n=request.top_n_tokens,
            grammar=request.grammar,
            logits_ops=backend.logits_ops,
            min_tokens=self.min_tokens,
        )
        self._vocabulary = vocabulary
        self._eos_token_ids = frozenset() if request.ignore_eos else target.eos_token_ids
        self._detokenizer = IncrementalDetokenizer(vocabulary, prompt.tokens)
        self._num_output_tokens = 0  # that `take_output` has given
        if request.prompt_logprobs:
            self.scored_prompt.append(self._standalone_token(prompt.tokens[0], math.nan))

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether all that the target has yet to run is the token that it chose last."""
        return bool(self.answer) and len(self.tokens) == self.num_computed_tokens + 1

    @property
    def next_page_is_shared(self) -> bool:
        """Whether its first uncomputed token lies in a page of the prefix cache."""
        return self.num_computed_tokens < self.num_published_pages * self.table.page_size

    @property
    def remaining(self) -> int:
        return self.request.max_new_tokens - len(self.answer)

    @property
    def unscored_prompt(self) -> range:
        """The positions whose logits are still needed, to score the prompt's next token."""
        if not self.scored_prompt:
            return range(0)
        return range(len(self.scored_prompt) - 1, len(self.prompt.tokens) - 1)

    def is_blocked(self) -> bool:
        """Whether a step would be wasted on it, since its grammar's mask is still not there."""
        grammar = self.sampler.grammar
        return self.awaits_grammar and grammar is not None and not grammar.has_mask()

    def score_prompt_token(self, logits: Tensor) -> None:
        """`[vocab_size]`, at the first of the unscored positions."""
        token = self.prompt.tokens[len(self.scored_prompt)]
        logprobs = logits.log_softmax(0)
        top = logprobs.topk(min(self.request.prompt_top_n_tokens, len(logprobs)))
        likeliest = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        self.scored_prompt.append(self._standalone_token(token, float(logprobs[token]), likeliest))

    def fail(self, message: str) -> None:
        self.finish_reason, self.error = FinishReason.ERROR, message

    def take_output(self) -> StepOutput | None:
        """What is new since the last call. The tokens of a step that failed are not given."""
        first = self._num_output_tokens
        if first == len(self.answer) and self.finish_reason is None:
            return None
        end = self._num_output_tokens = first if self.error else len(self.answer)
        completion = None
        if self.finish_reason is not None:
            completion = Completion(
                tokens=self.answer[:end],
                text=self.text,
                finish_reason=self.finish_reason,
                error=self.error,
                stats=self.stats,
                reused_prompt_tokens=self.reused_prompt_tokens,
                logits=self.logits,
            )
        scored_prompt = [] if first else self.scored_prompt
        return StepOutput(self.id, self.answer[first:end], completion, scored_prompt)

    def emit(self, outcomes: Outcomes, node: int) -> int | None:
        """Chooses the token after a node of its tree. None if the answer ends, or has to wait."""
        grammar = self.sampler.grammar
        self.awaits_grammar = grammar is not None and not grammar.wait_briefly()
        if self.awaits_grammar:
            return None
        try:
            outcome = outcomes[node]  # on a GPU, this may need the grammar's mask
            if self.request.output_logits and isinstance(outcome, Tensor):
                self.logits.append(outcome.clone())
            token, logprob, top = self.sampler.choose(outcome)
        except RequestError as error:
            self.fail(str(error))
            return None
        self.tokens.append(token)

        special = self._is_left_out_of_text(token)
        text = self._vocabulary.decode([token]) if special else self._detokenizer.push(token)
        self.finish_reason = self._reason_to_stop(token, text, special)
        rest = self._detokenizer.flush() if self.finish_reason else ""
        self.text += rest if special else text + rest
        alternatives = tuple(self._standalone_token(*candidate) for candidate in top)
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
        stop_sequences = request.stop_sequences if len(self.answer) >= request.min_tokens else ()
        for stop in stop_sequences:
            # A stop sequence may begin in earlier tokens, and end in the middle of this one.
            recent = self.text[max(0, len(self.text) + 1 - len(stop)) :] + text
            is_match = stop == text if special else stop in recent
            if is_match:
                return FinishReason.STOP_SEQUENCE
        return FinishReason.LENGTH if self.remaining == 1 else None

    def _standalone_token(
        self, token: int, logprob: float, top: Iterable[tuple[int, float]] = ()
    ) -> Token:
        text, special = self._vocabulary.decode([token]), token in self._vocabulary.special_ids
        return Token(
            token, logprob, text, special, tuple(self._standalone_token(*each) for each in top)
        )

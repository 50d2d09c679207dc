"""The sampler: chooses one token from one row of logits, so that no result depends on the batch."""

import math
from collections import Counter
from ctypes import c_float
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.ranking import LogitsOps
from tgi_eagle.engine.grammar import Constraint
from tgi_eagle.engine.request import SamplingParams, Watermark

NO_TOKEN = -1  # what is chosen from logits that are not finite

_WATERMARK_KEY = 15485863  # as in TGI and transformers, whose detectors then find the mark
_NUCLEUS_GUESS = 256  # most nuclei are smaller, which spares sorting the whole vocabulary


class Choice(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


class Outcomes(Protocol):
    """For each node of a tree, its choice or else its logits."""

    def __getitem__(self, node: int, /) -> Choice | Tensor: ...


class MinTokens(NamedTuple):
    """Tokens that may not be chosen until the answer has some length."""

    length: int = 0
    stop_token_ids: frozenset[int] = frozenset()


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        prompt_tokens: list[int],
        top_n: int,
        grammar: Constraint | None = None,
        logits_ops: LogitsOps | None = None,
        min_tokens: MinTokens | None = None,
    ) -> None:
        self._logits_ops = logits_ops or LogitsOps()
        self._params = params
        self.grammar = None if grammar is None else grammar.copy()
        self._previous = prompt_tokens[-1]
        self._top_n = top_n
        self._length = len(prompt_tokens)
        self._counts = Counter(prompt_tokens)
        self._answer_counts: Counter[int] = Counter()
        min_tokens = min_tokens or MinTokens()
        self._min_length = len(prompt_tokens) + min_tokens.length
        self._stop_ids = torch.tensor(list(min_tokens.stop_token_ids), dtype=torch.long)
        self._bias_ids = torch.tensor(list(params.logit_bias), dtype=torch.long)
        self._biases = torch.tensor(list(params.logit_bias.values()), dtype=torch.float32)

    def choose(self, logits: Tensor | Choice) -> Choice:
        """Picks the next token from `[vocab_size]`, unless that is done, and remembers it."""
        choice = logits if isinstance(logits, Choice) else self._pick(logits)
        if (token := choice.token) == NO_TOKEN:
            raise RequestError("the logits are not finite; the model or a penalty overflowed")
        if self.grammar is not None:
            self.grammar.advance(token)
        self._previous = token
        self._length += 1
        self._counts[token] += 1
        self._answer_counts[token] += 1
        return choice

    def _pick(self, logits: Tensor) -> Choice:
        params, logits_ops = self._params, self._logits_ops
        temperature = params.temperature if params.samples else 1.0
        if params.watermark is not None:
            logits = _apply_watermark(logits, self._previous, params.watermark)
        if params.logit_bias:
            logits = logits.index_add(0, self._bias_ids, self._biases)
        scores = self._apply_penalties(logits)
        if self.grammar is not None:
            scores = self.grammar.masked(scores)
        if self._length < self._min_length:
            scores = _without(scores, self._stop_ids)
        if not (ranked := logits_ops.top_k_logprobs(scores, 1, temperature)):
            return Choice(NO_TOKEN, math.nan, [])

        token_ids = None  # of `scores`, once that has been truncated
        if params.samples and params.truncates:
            token_ids, scores = _truncated((scores - scores[ranked[0][0]]) / temperature, params)
            ranked, temperature = logits_ops.top_k_logprobs(scores, 1), 1.0
        ((best, best_logprob),) = ranked
        index = best
        if params.samples:
            noisy = logits_ops.add_gumbel_noise(
                scores, temperature, params.seed, self._length, token_ids
            )
            index = logits_ops.top_k_logprobs(noisy, 1)[0][0]

        def with_logprob(index: int) -> tuple[int, float]:
            logprob = best_logprob
            if index != best:
                values = scores.numpy()
                logprob += (float(values[index]) - float(values[best])) / temperature
            # Rounded as the protocol rounds it, so that every caller sees one value.
            token = index if token_ids is None else int(token_ids[index])
            return token, c_float(logprob).value

        top = logits_ops.top_k_logprobs(scores, self._top_n, temperature) if self._top_n else []
        token, logprob = with_logprob(index)
        return Choice(token, logprob, [with_logprob(each) for each, _ in top])

    def _apply_penalties(self, logits: Tensor) -> Tensor:
        params = self._params
        if params.repetition_penalty != 1 or params.tgi_frequency_penalty:
            ids, counts = _as_tensors(self._counts)
            seen, penalty = logits[ids], params.repetition_penalty
            seen = torch.where(seen < 0, seen * penalty, seen / penalty)
            seen -= params.tgi_frequency_penalty * counts / self._length
            logits = logits.index_put((ids,), seen)
        if self._answer_counts and (params.frequency_penalty or params.presence_penalty):
            ids, counts = _as_tensors(self._answer_counts)
            penalties = params.frequency_penalty * counts + params.presence_penalty
            logits = logits.index_put((ids,), logits[ids] - penalties)
        return logits


def _apply_watermark(logits: Tensor, previous: int, watermark: Watermark) -> Tensor:
    """Favours a share of the vocabulary that the previous token picks (Kirchenbauer et al.)."""
    generator = torch.Generator().manual_seed(_WATERMARK_KEY * previous)
    green = torch.randperm(len(logits), generator=generator)[: int(len(logits) * watermark.gamma)]
    return logits.index_put((green,), logits[green] + watermark.delta)


def _without(scores: Tensor, token_ids: Tensor) -> Tensor:
    """Unless they are all that is left: a finished grammar allows only EOS."""
    rest = scores.index_fill(0, token_ids[token_ids < len(scores)], -math.inf)
    return scores if rest.max() == -math.inf else rest


def _as_tensors(counts: Counter[int]) -> tuple[Tensor, Tensor]:
    return torch.tensor(list(counts)), torch.tensor(list(counts.values()), dtype=torch.float32)


def _truncated(scores: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """The ids and scores of the tokens that min-p, top-k, top-p and typical-p leave, in turn."""
    token_ids = torch.arange(len(scores))
    for applies, keep, setting in (
        (params.min_p > 0, _min_p, params.min_p),
        (0 < params.top_k < len(scores), _top_k, params.top_k),
        (params.top_p < 1, _top_p, params.top_p),
        (params.typical_p < 1, _typical, params.typical_p),
    ):
        if applies:
            kept = keep(scores, setting)
            token_ids, scores = token_ids[kept], scores[kept]
    return token_ids, scores


def _min_p(scores: Tensor, share: float) -> Tensor:
    return (scores >= scores.max() + math.log(share)).nonzero().flatten()


def _top_k(scores: Tensor, count: float) -> Tensor:
    least = scores.topk(min(int(count), len(scores))).values[-1]
    return (scores >= least).nonzero().flatten()


def _top_p(scores: Tensor, mass: float) -> Tensor:
    probabilities = scores.softmax(0)
    likeliest, order = probabilities.topk(min(_NUCLEUS_GUESS, len(scores)))
    if likeliest.sum() <= mass:
        likeliest, order = probabilities.sort(descending=True)
    return order[: _enough(likeliest, mass)]


def _typical(scores: Tensor, mass: float) -> Tensor:
    logprobs = scores.log_softmax(0)
    probabilities = logprobs.exp()
    entropy = -(probabilities * logprobs).nansum()
    order = (logprobs + entropy).abs().argsort(stable=True)
    return order[: _enough(probabilities[order], mass)]


def _enough(probabilities: Tensor, mass: float) -> int:
    """How many leading tokens it takes to reach `mass`."""
    return int((probabilities.cumsum(0) < mass).sum()) + 1

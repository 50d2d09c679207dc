"""Chooses a token at every node at once, on the device, and reads a whole step back in one go.

It follows `Sampler`, for the requests that have no penalty, bias or mask.
"""

import math
from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.core.noise import gumbel_noise_by_row, seed_key
from tgi_eagle.core.step import Step
from tgi_eagle.engine.batch import Rows
from tgi_eagle.engine.request import SamplingParams
from tgi_eagle.engine.sampling import NO_TOKEN, Choice, Outcomes

_BLOCK_ROWS = 64  # sorting and noise take many times the memory of the logits


def sample_and_sync(
    batch: list[Rows], step: Step, logits: Tensor, backend: Backend, also: Sequence[Tensor]
) -> tuple[list[Outcomes], list[list[float]]]:
    """`logits` has a line for each row of a tree. The same read brings the values of `also`."""
    if not len(logits):
        return [[] for _ in batch], []
    options = [rows.sequence.request.sampling for rows in batch for _ in rows.tree_rows]
    positions = step.logical_positions[backend.indices([i for r in batch for i in r.tree_rows])] + 1
    top_n = min(max(rows.sequence.request.top_n_tokens for rows in batch), logits.shape[1])
    blocks = (slice(first, first + _BLOCK_ROWS) for first in range(0, len(logits), _BLOCK_ROWS))
    choices = torch.cat(
        [_choose(logits[b], options[b], positions[b], top_n, backend) for b in blocks]
    )

    numbers, *values = _read_back([choices, *also])
    width = choices.shape[1]
    lines = [numbers[start : start + width] for start in range(0, len(numbers), width)]
    outcomes: list[Outcomes] = []
    first = 0
    for rows in batch:
        own, wanted = slice(first, first + rows.tree_size), rows.sequence.request.top_n_tokens
        first = own.stop
        if rows.sequence.sampler.changes_logits:
            outcomes.append(logits[own].cpu())
        else:
            outcomes.append([_as_choice(line, top_n, wanted) for line in lines[own]])
    return outcomes, values


def _read_back(tensors: list[Tensor]) -> list[list[float]]:
    """Each flattened, with one wait for the device."""
    numbers = iter(torch.cat([tensor.flatten().double() for tensor in tensors]).tolist())
    return [list(islice(numbers, tensor.numel())) for tensor in tensors]


def _as_choice(line: list[float], top_n: int, wanted: int) -> Choice:
    token, logprob, *top = line
    pairs = list(zip(top[:top_n], top[top_n:], strict=True))[:wanted]
    return Choice(int(token), logprob, [(int(i), p) for i, p in pairs if p > -math.inf])


def _choose(
    logits: Tensor, options: list[SamplingParams], positions: Tensor, top_n: int, backend: Backend
) -> Tensor:
    """For each row: a token, its log-probability, the top tokens, and theirs."""
    best, tokens = logits.max(1, keepdim=True)
    scores = logits
    if any(each.samples for each in options):
        vocab_size = logits.shape[1]
        settings = [
            (o.samples, o.temperature, min(o.top_k or vocab_size, vocab_size), o.top_p, o.typical_p)
            for o in options
        ]
        by_setting = backend.upload(torch.tensor(settings)).T[..., None]
        samples, temperature, top_k, top_p, typical_p = by_setting
        scores = (logits - best) / temperature
        if any(each.min_p for each in options):
            min_p = backend.upload(torch.tensor([each.min_p for each in options]))[:, None]
            scores = scores.masked_fill(scores < min_p.log(), -math.inf)
        if any(each.top_k or each.top_p < 1 for each in options):
            ranked, order = scores.sort(dim=1, descending=True)
            scores = scores.masked_fill(scores < ranked.gather(1, top_k.long() - 1), -math.inf)
            scores = _within_mass(scores, order, top_p)
        if any(each.typical_p < 1 for each in options):
            logprobs = scores.log_softmax(1)
            entropy = -(logprobs.exp() * logprobs).nansum(1, keepdim=True)
            scores = _within_mass(
                scores, (logprobs + entropy).abs().argsort(dim=1, stable=True), typical_p
            )
        keys = backend.indices([seed_key(each.seed) for each in options])
        noise = gumbel_noise_by_row(keys, positions, torch.arange(vocab_size, device=logits.device))
        tokens = torch.where(samples > 0, (scores + noise).argmax(1, keepdim=True), tokens)
    logprobs = scores.log_softmax(1)
    top = logprobs.topk(top_n)
    columns = (
        tokens.where(best.isfinite(), NO_TOKEN),
        logprobs.gather(1, tokens),
        top.indices,
        top.values,
    )
    return torch.cat([column.double() for column in columns], dim=1)


def _within_mass(scores: Tensor, order: Tensor, mass: Tensor) -> Tensor:
    """Keeps tokens, in this order, until their probabilities reach `mass`."""
    probabilities = scores.softmax(1).gather(1, order)
    is_late = (probabilities.cumsum(1) - probabilities >= mass) & (mass < 1)
    return scores.masked_fill(is_late.scatter(1, order, is_late), -math.inf)

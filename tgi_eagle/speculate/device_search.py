"""Tree search on the device, in tensors of fixed shapes, so that the host never waits for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Backend
from tgi_eagle.core.noise import gumbel_noise_by_row, seed_key
from tgi_eagle.core.step import Step
from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.drafter import DraftOutput, SequenceData
from tgi_eagle.speculate.proposal import Proposal
from tgi_eagle.speculate.tree_search import max_expanded

_HOPELESS = -1e4


def grow_on_device(
    sequences: Sequence[SequenceData],
    nodes: int,
    roots: DraftOutput,
    token_ids: Tensor,
    backend: Backend,
    build_step: Callable[[Tree, int], Step],
    run: Callable[[Step, Tensor], DraftOutput],
) -> Proposal:
    """As `TreeSearch`, but every level expands the same number of nodes, however unlikely.

    `build_step` makes the step for a tree's nodes from some node on, under each sequence. `run`
    takes such a step and the states of its rows' parents.
    """
    batch, children = len(sequences), min(nodes, tuning.MAX_CHILDREN, len(token_ids))
    width = min(max(nodes // 2, 1), tuning.MAX_EXPANDED, children)
    levels = min(1 + max_expanded(nodes) // width, 2 + nodes // 2, nodes, tuning.MAX_DEVICE_LEVELS)
    rank = _Ranking(sequences, token_ids, children, backend)
    each = torch.arange(batch, device=backend.device)[:, None]

    # Candidates are numbered from 1, level after level, and the root is 0.
    output = roots
    scores = torch.zeros(batch, 1, device=backend.device)  # [batch, frontier]
    numbers = each.new_zeros(batch, 1)  # [batch, frontier]
    slots = each.new_zeros(batch, 1, 0)  # [batch, frontier, depth], of each one's branch
    layout = Tree(0)  # a tree with the expanded nodes' depths
    by_level, next_number = [], 1
    for depth in range(1, levels + 1):
        logprobs, tokens = rank(output.logits, depth)  # [batch, frontier * children]
        scores = (scores.repeat_interleave(children, 1) + logprobs).clamp(min=_HOPELESS)
        by_level.append((scores, tokens, numbers.repeat_interleave(children, 1)))
        if depth == levels:
            break
        scores, best = scores.topk(width)
        numbers, lanes_above = next_number + best, best // children
        next_number += tokens.shape[1]
        first = len(layout)
        for lane in range(width):
            layout.add(first - width + lane if depth > 1 else ROOT, 0)
        step = build_step(layout, first)
        slots = torch.cat([slots[each, lanes_above], step.slots.view(batch, width, 1)], 2)
        step = replace(step, tokens=tokens[each, best].flatten(), branch_slots=slots.flatten(0, 1))
        states = output.state.unflatten(0, (batch, -1))
        output = run(step, states[each, lanes_above].flatten(0, 1))

    scores, tokens, parents = (torch.cat(parts, 1) for parts in zip(*by_level, strict=True))
    # The sort is stable, so a child never overtakes its parent.
    order = scores.argsort(dim=1, descending=True, stable=True)
    node_by_number = functional.pad(order.argsort(dim=1) + 1, (1, 0), value=ROOT)
    kept = order[:, :nodes]
    has_failed = scores[:, :1] <= _HOPELESS  # only a NaN leaves even the likeliest child hopeless
    return Proposal(
        tokens=tokens[each, kept].flatten(),
        parents=node_by_number[each, parents[each, kept]].flatten(),
        logprobs=scores[each, kept].masked_fill(has_failed, math.nan).flatten(),
        counts=[kept.shape[1]] * batch,
        is_async=True,
    )


class _Ranking:
    """The likeliest children of each frontier node, under the noise that the target will use."""

    def __init__(
        self, sequences: Sequence[SequenceData], token_ids: Tensor, children: int, backend: Backend
    ) -> None:
        self._token_ids, self._children, self._batch = token_ids, children, len(sequences)
        self._has_noise = any(sequence.noise for sequence in sequences)
        if self._has_noise:
            self._keys = backend.indices(
                [seed_key(s.noise.seed) if s.noise else 0 for s in sequences]
            )
            self._lengths = backend.indices([len(sequence.tokens) for sequence in sequences])
            temperatures = [s.noise.temperature if s.noise else 0.0 for s in sequences]
            self._temperatures = backend.upload(torch.tensor(temperatures))[:, None, None]

    def __call__(self, logits: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """`[batch * frontier, draft vocab]` to scores and tokens `[batch, candidates]`."""
        scores = logits.float().unflatten(0, (self._batch, -1))
        if self._has_noise:
            noise = gumbel_noise_by_row(self._keys, self._lengths + depth - 1, self._token_ids)
            noisy = (scores - scores.amax(2, keepdim=True)) / self._temperatures + noise[:, None]
            scores = torch.where(self._temperatures > 0, noisy, scores)
        logprobs = (scores * tuning.SHARPNESS).log_softmax(2).nan_to_num(_HOPELESS).clamp(max=0)
        values, indices = logprobs.topk(self._children)
        return values.flatten(1), self._token_ids[indices].flatten(1)

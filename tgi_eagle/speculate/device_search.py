"""Tree search on the device, in tensors of fixed shapes, so that one CUDA graph holds all of it."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.core.tree import ROOT
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.drafter import DraftOutput
from tgi_eagle.speculate.tree_search import max_expanded

MAX_DEVICE_EXPANDED = (tuning.MAX_DEVICE_LEVELS - 1) * tuning.MAX_EXPANDED
_HOPELESS = -1e4


def device_tree_sizes(most: int) -> list[int]:
    """The numbers of nodes that the draft has graphs for, ascending."""
    return [size for size in tuning.DEVICE_TREE_SIZES if size < most] + [most]


class SearchShape(NamedTuple):
    nodes: int  # of the result, below its root
    levels: int  # passes of the draft, the root's included
    width: int  # the nodes that each later pass expands
    children: int  # of each

    @classmethod
    def of(cls, nodes: int, draft_vocab_size: int) -> Self:
        children = min(nodes, tuning.MAX_CHILDREN, draft_vocab_size)
        width = min(max(nodes // 2, 1), tuning.MAX_EXPANDED, children)
        levels = min(
            1 + max_expanded(nodes) // width, 2 + nodes // 2, nodes, tuning.MAX_DEVICE_LEVELS
        )
        candidates = children * (1 + (levels - 1) * width)
        return cls(min(nodes, candidates), levels, width, children)


# From logits `[batch * frontier, draft vocab]` and their children's depth, to the likeliest
# children's log-probabilities and tokens `[batch * frontier, children]`.
Rank = Callable[[Tensor, int], tuple[Tensor, Tensor]]
# Runs a level, from its tokens `[batch, width]`, each one's parent in the level above
# `[batch, width]`, and those parents' states `[batch * width, hidden_size]`.
Expand = Callable[[Tensor, Tensor, Tensor], DraftOutput]


def grow_on_device(
    shape: SearchShape, roots: DraftOutput, rank: Rank, expand: Expand
) -> tuple[Tensor, Tensor, Tensor]:
    """As `TreeSearch`, but every level expands the same number of nodes, however unlikely.

    Returns the tokens, parents and log-probabilities `[batch * nodes]` of a `Proposal`.
    """
    batch, children, device = len(roots.state), shape.children, roots.state.device
    each = torch.arange(batch, device=device)[:, None]

    # Candidates are numbered from 1, level after level, and the root is 0.
    output = roots
    scores = torch.zeros(batch, 1, device=device)  # [batch, frontier]
    numbers = each.new_zeros(batch, 1)  # [batch, frontier]
    by_level, next_number = [], 1
    for depth in range(1, shape.levels + 1):
        logprobs, tokens = rank(output.logits, depth)
        logprobs = logprobs.view(batch, -1, children).nan_to_num(_HOPELESS).clamp_(_HOPELESS, 0)
        scores, tokens = (scores[..., None] + logprobs).flatten(1), tokens.view(batch, -1)
        by_level.append((scores, tokens, numbers))
        if depth == shape.levels:
            break
        scores, best = scores.topk(shape.width)
        numbers, above = next_number + best, best // children
        next_number += tokens.shape[1]
        states = output.state.unflatten(0, (batch, -1))[each, above].flatten(0, 1)
        output = expand(tokens.gather(1, best), above, states)

    scores, tokens, expanded = (torch.cat(parts, 1) for parts in zip(*by_level, strict=True))
    # The sort is stable, so a child never overtakes its parent.
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    node_by_number = functional.pad(order.argsort(dim=1) + 1, (1, 0), value=ROOT)
    kept = order[:, : shape.nodes]
    has_failed = scores[:, :1] <= _HOPELESS  # only a NaN leaves even the likeliest child hopeless
    return (
        tokens.gather(1, kept).flatten(),
        node_by_number.gather(1, expanded.gather(1, kept // children)).flatten(),
        scores[:, : shape.nodes].masked_fill(has_failed, math.nan).flatten(),
    )

"""Tree search on the device, in tensors of fixed shapes, so that one CUDA graph holds all of it."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.core.options import MAX_SPECULATE
from tgi_eagle.core.tree import ROOT
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.tree_search import max_expanded

MAX_DEVICE_EXPANDED = (tuning.MAX_DEVICE_LEVELS - 1) * tuning.MAX_EXPANDED
HOPELESS = -1e4  # the log-probability of a child that has no chance, or whose own is NaN


def device_tree_sizes(most: int) -> list[int]:
    """The numbers of nodes that the draft has graphs for, ascending."""
    return [size for size in tuning.DEVICE_TREE_SIZES if size < most] + [most]


class SearchShape(NamedTuple):
    nodes: int  # of the result, below its root
    widths: tuple[int, ...]  # the nodes that are expanded at each depth below the root
    children: int  # of each

    @property
    def levels(self) -> int:
        """The greatest depth of a node."""
        return 1 + len(self.widths)

    @classmethod
    def of(cls, nodes: int, draft_vocab_size: int, depth: int = MAX_SPECULATE) -> Self:
        """For a draft whose every level is a pass."""
        children = min(nodes, tuning.MAX_CHILDREN, draft_vocab_size)
        width = min(max(nodes // 2, 1), tuning.MAX_EXPANDED, children)
        levels = min(
            1 + max_expanded(nodes) // width, 2 + nodes // 2, nodes, tuning.MAX_DEVICE_LEVELS
        )
        return cls._filled(nodes, [width] * (min(levels, depth) - 1), children)

    @classmethod
    def exact(cls, nodes: int, draft_vocab_size: int, depth: int) -> Self:
        """It misses none of the likeliest paths.

        A child comes after its ancestors, and after all that are likelier than its parent.
        """
        children = min(nodes, tuning.MAX_CHILDREN, draft_vocab_size)
        widths = [min(children**level, nodes - level) for level in range(1, min(nodes, depth))]
        return cls._filled(nodes, widths, children)

    @classmethod
    def _filled(cls, nodes: int, widths: list[int], children: int) -> Self:
        return cls(min(nodes, children * (1 + sum(widths))), tuple(widths), children)


# Some nodes' likeliest children: their log-probabilities and tokens `[nodes, children]`.
Ranked = tuple[Tensor, Tensor]
# Ranks the children of a level's nodes, from its depth, their tokens `[batch, width]`, and each
# one's parent in the level above `[batch, width]`.
Expand = Callable[[int, Tensor, Tensor], Ranked]


def grow_on_device(
    shape: SearchShape, roots: Ranked, expand: Expand
) -> tuple[Tensor, Tensor, Tensor]:
    """As `TreeSearch`, but each level expands a fixed number of nodes, however unlikely.

    Returns the tokens, parents and log-probabilities `[batch * nodes]` of a `Proposal`.
    """
    logprobs, tokens = roots
    batch, children = len(tokens), shape.children

    # Candidates are numbered from 1, level after level, and the root is 0.
    scores = logprobs.new_zeros(batch, 1)  # [batch, frontier]
    numbers = tokens.new_zeros(batch, 1)  # [batch, frontier]
    by_level, next_number = [], 1
    for depth in range(1, shape.levels + 1):
        logprobs = logprobs.view(batch, -1, children).nan_to_num(HOPELESS).clamp_(HOPELESS, 0)
        scores, tokens = (scores[..., None] + logprobs).flatten(1), tokens.view(batch, -1)
        by_level.append((scores, tokens, numbers))
        if depth == shape.levels:
            break
        scores, best = scores.topk(shape.widths[depth - 1])
        numbers = next_number + best
        next_number += tokens.shape[1]
        logprobs, tokens = expand(depth, tokens.gather(1, best), best // children)

    scores, tokens, expanded = (torch.cat(parts, 1) for parts in zip(*by_level, strict=True))
    # The sort is stable, so a child never overtakes its parent.
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    node_by_number = functional.pad(order.argsort(dim=1) + 1, (1, 0), value=ROOT)
    kept = order[:, : shape.nodes]
    has_failed = scores[:, :1] <= HOPELESS  # only a NaN leaves even the likeliest child hopeless
    return (
        tokens.gather(1, kept).flatten(),
        node_by_number.gather(1, expanded.gather(1, kept // children)).flatten(),
        scores[:, : shape.nodes].masked_fill(has_failed, math.nan).flatten(),
    )

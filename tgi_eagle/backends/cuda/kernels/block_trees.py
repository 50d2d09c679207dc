"""The likeliest paths through a block's guesses, when none depends on the tokens before it.

One program a sequence, with a node in each lane. Every node offers its best child that is not yet
in the tree, and the best offer becomes the next node.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.cuda.kernels.trees import TREE_LANES


@triton.jit(do_not_specialize=["depths", "children", "nodes"])
def _best_first_trees(
    child_logprobs,  # [batch, depths, children]
    child_tokens,
    tokens,  # [batch, nodes]
    parents,
    logprobs,
    depths,
    children,
    nodes,
    hopeless,
    LANES: tl.constexpr,
):
    sequence, lane = tl.program_id(0), tl.arange(0, LANES)
    first = sequence * depths * children
    best = tl.load(child_logprobs + first)
    score = tl.zeros([LANES], tl.float32)
    depth, taken = lane * 0, lane * 0
    node = 1
    while node <= nodes:
        has_child = (lane < node) & (depth < depths) & (taken < children)
        child = first + depth * children + taken
        logprob = tl.load(child_logprobs + child, mask=has_child, other=0.0)
        logprob = tl.where(logprob > hopeless, tl.minimum(logprob, 0.0), hopeless)
        offers = tl.where(has_child, score + logprob, float("-inf"))
        offer, parent = tl.max(offers, 0, return_indices=True)
        is_parent = lane == parent

        at = sequence * nodes + node - 1
        tl.store(tokens + at, tl.load(child_tokens + tl.sum(tl.where(is_parent, child, 0))))
        tl.store(parents + at, parent.to(tl.int64))
        tl.store(logprobs + at, tl.where(best == best, offer, best))
        score = tl.where(lane == node, offer, score)
        depth = tl.where(lane == node, tl.sum(tl.where(is_parent, depth, 0)) + 1, depth)
        taken += is_parent.to(tl.int32)
        node += 1


def best_first_trees(
    child_logprobs: Tensor,  # [batch, depths, children], float32, the likeliest first
    child_tokens: Tensor,
    nodes: int,  # no more than there are paths
    hopeless: float,  # the least log-probability of a child, which also stands in for NaN
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, parents and log-probabilities `[batch * nodes]` of a `Proposal`.

    A tree whose first guess is NaN has that log-probability throughout.
    """
    batch, depths, children = child_logprobs.shape
    assert nodes < TREE_LANES
    tokens, parents = (child_tokens.new_empty(batch * nodes) for _ in range(2))
    logprobs = torch.empty_like(tokens, dtype=torch.float32)
    _best_first_trees[(batch,)](
        child_logprobs.contiguous(),
        child_tokens.contiguous(),
        tokens,
        parents,
        logprobs,
        depths,
        children,
        nodes,
        float(hopeless),
        LANES=TREE_LANES,
        num_warps=1,
    )
    return tokens, parents, logprobs

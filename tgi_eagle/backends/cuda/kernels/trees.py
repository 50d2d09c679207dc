"""Trees that the host has not read: laying them out in a step, and following the target's path.

Each is one program a sequence, with a node in each lane.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.core.step import Step

TREE_LANES = 64  # the root, the draft's nodes and the host's, together
_LANES = tl.constexpr(TREE_LANES)


class TreePlan(NamedTuple):
    """One sequence's row of `plans`. All zeros stand for no tree."""

    root_row: int  # in the step
    first_node: int  # the root's place among the rows that have logits
    nodes: int  # how many get a row below the root
    first_drafted: int  # in the proposal
    drafted: int
    # In the heap: each given node's token, then each one's parent, then as float64 each one's
    # probability if its parent is reached, then the draft's calibration.
    first_word: int
    given: int  # nodes that the host has


_PLAN_WORDS = tl.constexpr(len(TreePlan._fields))


@triton.jit
def _at(values, lane, index):
    return tl.sum(tl.where(lane == index, values, 0))


@triton.jit
def _load_float(pointer, mask):
    return tl.load(pointer, mask=mask, other=0).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "branch_width"])
def _place_trees(
    plans,
    heap,
    drafted_tokens,
    drafted_parents,
    drafted_logprobs,
    tokens,
    positions,
    rotary_positions,
    slots,
    branch_slots,
    parent_nodes,
    rows,
    branch_width,
    vocab_size,
    BINS: tl.constexpr,
    MAX_PROB: tl.constexpr,
    AGREEMENT: tl.constexpr,
):
    plan = plans + tl.program_id(0) * _PLAN_WORDS
    nodes = tl.load(plan + 2).to(tl.int32)
    if nodes > 0:
        root_row, first_node = tl.load(plan), tl.load(plan + 1)
        drafted, given = tl.load(plan + 4).to(tl.int32), tl.load(plan + 6).to(tl.int32)
        words = heap + tl.load(plan + 5)
        lane = tl.arange(0, _LANES)
        is_drafted = (lane > 0) & (lane <= drafted)
        is_given = (lane > drafted) & (lane <= drafted + given)
        in_proposal, in_heap = tl.load(plan + 3) + lane - 1, words + lane - 1 - drafted

        # The draft's nodes are checked when read, and until then must index nothing amiss.
        token = tl.load(drafted_tokens + in_proposal, mask=is_drafted, other=0)
        token = tl.minimum(tl.maximum(token, 0), vocab_size - 1)
        token += tl.load(in_heap, mask=is_given, other=0)
        parent = tl.load(drafted_parents + in_proposal, mask=is_drafted, other=0)
        parent += tl.load(in_heap + given, mask=is_given, other=0)
        parent = tl.maximum(tl.minimum(parent, lane - 1), 0).to(tl.int32)

        rank = lane
        if drafted > 0:
            path = tl.load(drafted_logprobs + in_proposal, mask=is_drafted, other=0).to(tl.float32)
            logprob = path - tl.gather(path, parent, 0)
            prob = tl.where(logprob < 0, tl.exp(logprob), 1.0)
            which_bin = tl.minimum((prob * BINS).to(tl.int32), BINS - 1)
            prob *= _load_float(words + 3 * given + which_bin, is_drafted)
            prob = tl.minimum(prob + _load_float(in_heap + 2 * given, is_given), MAX_PROB)

            # The host's nodes are then a chain, which follows the draft's tree while they agree.
            above = drafted * 0
            own = drafted + 1
            while own <= drafted + given:
                agrees = is_drafted & (parent == above) & (token == _at(token, lane, own))
                twin = tl.min(tl.where(agrees, lane, own))
                parent = tl.where(lane == own, above, parent)
                if twin != own:
                    other = _at(prob, lane, own)
                    low, high = tl.minimum(prob, other), tl.maximum(prob, other)
                    prob = tl.where(lane == twin, high + AGREEMENT * low * (1 - high), prob)
                    prob = tl.where(lane == own, 0.0, prob)
                above = twin
                own += 1

            # Each round doubles how far up a node has summed. A child scores below its parent.
            score = tl.where(lane > 0, tl.log(tl.maximum(prob, 1e-30)), 0.0)
            jump = parent
            for _ in range(6):
                score += tl.gather(score, jump, 0)
                jump = tl.gather(jump, jump, 0)
            score = tl.where(lane <= drafted + given, score, float("-inf"))
            is_tied = (score[None, :] == score[:, None]) & (lane[None, :] < lane[:, None])
            rank = tl.sum(((score[None, :] > score[:, None]) | is_tied).to(tl.int32), 1)

        is_kept = (rank > 0) & (rank <= nodes)
        depth = lane * 0
        ancestor = tl.where(is_kept, lane, 0)
        while tl.max(ancestor) > 0:
            depth += (ancestor > 0).to(tl.int32)
            ancestor = tl.gather(parent, ancestor, 0)

        row = root_row + rank
        tl.store(tokens + row, token, mask=is_kept)
        tl.store(parent_nodes + first_node + rank, first_node + tl.gather(rank, parent, 0), is_kept)
        tl.store(positions + row, tl.load(positions + root_row) + depth, mask=is_kept)
        for axis in tl.static_range(3):
            rotary = rotary_positions + axis * rows
            tl.store(rotary + row, tl.load(rotary + root_row) + depth, mask=is_kept)
        slot = tl.load(slots + row, mask=is_kept, other=0).to(tl.int32)
        ancestor = lane
        while tl.max(depth) > 0:
            depth -= 1
            on_branch = branch_slots + row * branch_width + depth
            tl.store(on_branch, tl.gather(slot, ancestor, 0).to(tl.int64), mask=depth >= 0)
            ancestor = tl.gather(parent, ancestor, 0)


class Merging(NamedTuple):
    """The constants with which a draft's probabilities are calibrated, and merged with others."""

    bins: int
    max_prob: float
    agreement_weight: float


def place_trees(
    step: Step,
    parent_nodes: Tensor,  # [rows with logits]
    plans: Tensor,  # [sequences, fields of TreePlan]
    heap: Tensor,
    proposal: Sequence[Tensor],  # tokens, parents, log-probabilities of paths
    vocab_size: int,
    merging: Merging,
) -> None:
    """Fills in the tokens, positions, branches and parents of the rows below each root.

    A tree that is only the host's keeps its order. Otherwise the likeliest nodes get the rows.
    """
    _place_trees[(len(plans),)](
        plans,
        heap,
        *proposal,
        step.tokens,
        step.logical_positions,
        step.rotary_positions,
        step.slots,
        step.branch_slots,
        parent_nodes,
        *step.branch_slots.shape,
        vocab_size,
        BINS=merging.bins,
        MAX_PROB=merging.max_prob,
        AGREEMENT=merging.agreement_weight,
        num_warps=2,
    )


@triton.jit(do_not_specialize=["longest"])
def _follow_paths(links, first_rows, sizes, rows, chosen_tokens, lengths, longest):
    sequence, lane = tl.program_id(0), tl.arange(0, _LANES)
    first, size = tl.load(first_rows + sequence), tl.load(sizes + sequence)
    token = tl.load(links + (first + lane) * 3, mask=lane < size, other=0)
    parent = tl.load(links + (first + lane) * 3 + 1, mask=lane < size, other=-1)
    node = tl.where(size > 0, 0, _LANES)
    length = node * 0
    while (node < _LANES) & (length < longest):
        chosen = tl.load(links + (first + node) * 3 + 2)
        tl.store(rows + sequence * longest + length, first + node)
        tl.store(chosen_tokens + sequence * longest + length, tl.maximum(chosen, 0))
        node = tl.min(tl.where((parent == first + node) & (token == chosen), lane, _LANES))
        length += 1
    tl.store(lengths + sequence, length.to(tl.int64))


def follow_paths(
    links: Tensor, first_rows: Tensor, sizes: Tensor, longest: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The path that the host will accept in each tree, so that the draft need not wait for it.

    `links` `[rows, 3]` has each node's token, its parent's row and the token chosen after it.
    Returns the rows and the chosen tokens `[trees, longest]`, padded with 0, and their lengths.
    """
    rows, tokens = links.new_zeros(2, len(sizes), longest)
    lengths = torch.empty_like(sizes)
    _follow_paths[(len(sizes),)](
        links, first_rows, sizes, rows, tokens, lengths, longest, num_warps=2
    )
    return rows, tokens, lengths

"""The likeliest children of a draft's nodes, under the noise that the target will use.

One launch ranks each block of the vocabulary by itself, and a second merges the blocks.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.cuda.kernels.noise import gumbel_noise

MAX_CHILDREN = 8

_BLOCK = 4096  # logits in one program
_SMALL_TILE = 2048  # a program takes several rows of a vocabulary that is smaller than this
_NO_CHANCE = tl.constexpr(-1e30)  # still above the minus infinity of a token that is taken


@triton.jit(
    do_not_specialize=["rows", "frontier", "offset", "count"],
    do_not_specialize_on_alignment=["seed_keys", "temperatures", "positions"],
)
def rank_blocks(
    logits,  # [rows, VOCAB]
    token_ids,  # [VOCAB]
    seed_keys,  # [rows / frontier]
    temperatures,
    positions,
    logprobs,  # [rows, BLOCKS, count], among the tokens of the block
    tokens,
    peaks,  # [rows, BLOCKS], the largest logit, from which the block's scores are measured
    log_sums,  # [rows, BLOCKS], of the exponentials of the scores
    row_stride,
    rows,
    frontier,
    offset,
    count,
    sharpness,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row, owner = row < rows, row // frontier
    lane, first = tl.arange(0, BLOCK)[None, :], tl.program_id(1) * BLOCK
    column = first + lane
    is_column = column < VOCAB
    values = tl.load(
        logits + row[:, None] * row_stride + column,
        mask=is_row[:, None] & is_column,
        other=float("-inf"),
    ).to(tl.float32)
    values = tl.where(values == values, values, float("inf"))  # a maximum would skip a NaN
    peak = tl.max(values, 1)
    is_finite = tl.abs(peak) < float("inf")
    scores = -tl.abs(tl.where(is_finite, peak, 0.0)[:, None] - values)

    temperature = tl.load(temperatures + owner, mask=is_row, other=0.0).to(tl.float32)
    if tl.max(temperature) > 0:
        noise = gumbel_noise(
            tl.load(seed_keys + owner, mask=is_row, other=0)[:, None],
            tl.load(positions + owner, mask=is_row, other=0)[:, None] + offset,
            tl.load(token_ids + column, mask=is_column, other=0),
        )
        noisy = scores / tl.where(temperature > 0, temperature, 1.0)[:, None] + noise
        scores = tl.where(temperature[:, None] > 0, noisy, scores)
    scores = tl.where(is_column, tl.maximum(scores * sharpness, _NO_CHANCE), float("-inf"))
    best = tl.max(scores, 1)
    scores -= best[:, None]
    log_sum = tl.log(tl.sum(tl.exp(scores), 1))

    at = row * BLOCKS + tl.program_id(1)
    tl.store(peaks + at, peak, mask=is_row)
    tl.store(log_sums + at, best + log_sum, mask=is_row)
    if BLOCKS == 1:  # no merge will follow
        log_sum = tl.where(is_finite, log_sum, float("nan"))
    rank = 0
    while rank < count:
        score, index = tl.max(scores, 1, return_indices=True)
        tl.store(logprobs + at * count + rank, score - log_sum, mask=is_row)
        tl.store(tokens + at * count + rank, tl.load(token_ids + first + index), mask=is_row)
        scores = tl.where(lane == index[:, None], float("-inf"), scores)
        rank += 1


@triton.jit(
    do_not_specialize=["frontier", "count"], do_not_specialize_on_alignment=["temperatures"]
)
def merge_blocks(
    block_logprobs,  # [rows, BLOCKS, count]
    block_tokens,
    peaks,  # [rows, BLOCKS]
    log_sums,
    temperatures,  # [rows / frontier]
    logprobs,  # [rows, count]
    tokens,
    frontier,
    count,
    sharpness,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
):
    row, lane = tl.program_id(0), tl.arange(0, LANES)
    is_lane, block = lane < BLOCKS * count, row * BLOCKS + lane // count
    temperature = tl.load(temperatures + row // frontier).to(tl.float32)
    block_peak = tl.load(peaks + block, mask=is_lane, other=float("-inf"))
    peak = tl.max(block_peak)
    is_finite = tl.abs(peak) < float("inf")
    gap = tl.abs(tl.where(is_finite, peak, 0.0) - block_peak)
    gap = gap / tl.where(temperature > 0, temperature, 1.0) * sharpness

    # The log-probability of each lane's block.
    share = tl.maximum(tl.load(log_sums + block, mask=is_lane, other=0.0) - gap, _NO_CHANCE)
    share -= tl.max(share)
    share -= tl.log(tl.sum(tl.where(lane % count == 0, tl.exp(share), 0.0)))
    first = row * BLOCKS * count
    scores = share + tl.load(block_logprobs + first + lane, mask=is_lane, other=float("-inf"))
    rank = 0
    while rank < count:
        score, index = tl.max(scores, 0, return_indices=True)
        tl.store(logprobs + row * count + rank, tl.where(is_finite, score, float("nan")))
        tl.store(tokens + row * count + rank, tl.load(block_tokens + first + index))
        scores = tl.where(lane == index, float("-inf"), scores)
        rank += 1


def top_children(
    logits: Tensor,  # [batch * frontier, draft vocab]
    token_ids: Tensor,  # [draft vocab], the target's
    seed_keys: Tensor,  # [batch]
    temperatures: Tensor,  # [batch], float64; 0 is greedy, with no noise
    positions: Tensor,  # [batch]; the noise is that of `positions + offset`
    offset: int,
    count: int,
    sharpness: float,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and distinct tokens `[batch * frontier, count]`, the likeliest first.

    The first of equals comes first. A row with a NaN, or whose largest logit is not finite, gives
    NaN and valid tokens. A token that has no chance gets -1e30 or less.
    """
    rows, vocab_size = logits.shape
    assert 0 < count <= min(MAX_CHILDREN, vocab_size) and logits.stride(1) == 1
    block = min(triton.next_power_of_2(vocab_size), _BLOCK)
    blocks, tile_rows = triton.cdiv(vocab_size, block), max(1, _SMALL_TILE // block)
    block_logprobs = logits.new_empty(rows, blocks * count, dtype=torch.float32)
    block_tokens = logits.new_empty(rows, blocks * count, dtype=torch.int64)
    shared: dict[str, Any] = {
        "peaks": block_logprobs.new_empty(rows, blocks),
        "log_sums": block_logprobs.new_empty(rows, blocks),
        "temperatures": temperatures.contiguous(),
        "frontier": rows // len(seed_keys),
        "count": count,
        "sharpness": float(sharpness),
        "BLOCKS": blocks,
    }
    rank_blocks[triton.cdiv(rows, tile_rows), blocks](
        logits=logits,
        token_ids=token_ids.contiguous(),
        seed_keys=seed_keys.contiguous(),
        positions=positions.contiguous(),
        logprobs=block_logprobs,
        tokens=block_tokens,
        row_stride=logits.stride(0),
        rows=rows,
        offset=offset,
        VOCAB=vocab_size,
        BLOCK=block,
        ROWS=tile_rows,
        num_warps=8,
        maxnreg=128,  # or ptxas may spill to fit more programs
        **shared,
    )
    if blocks == 1:
        return block_logprobs, block_tokens
    logprobs, tokens = block_logprobs.new_empty(rows, count), block_tokens.new_empty(rows, count)
    merge_blocks[(rows,)](
        block_logprobs=block_logprobs,
        block_tokens=block_tokens,
        logprobs=logprobs,
        tokens=tokens,
        LANES=triton.next_power_of_2(blocks * MAX_CHILDREN),
        **shared,
    )
    return logprobs, tokens

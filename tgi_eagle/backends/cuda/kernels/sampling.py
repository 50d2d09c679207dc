"""Chooses a token at every node of a step's trees, as the host's `Sampler` would.

There are three launches, whatever the requests ask for: the penalties, a scan that many programs
share, which sums up each small group of tokens, and the choice among the groups. Only truncation
and the top-n read logits again, from the groups that can matter.

Among equal logits the lowest id comes first. Top-k keeps all that tie with its last token, and
top-p and typical-p only as many as they need.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.cuda.kernels import sampling_layout as layout
from tgi_eagle.backends.cuda.kernels import truncation
from tgi_eagle.backends.cuda.kernels.noise import gumbel_noise
from tgi_eagle.backends.cuda.kernels.penalties import apply_penalties
from tgi_eagle.backends.cuda.kernels.sampling_layout import CHOICE_WIDTH, SETTINGS
from tgi_eagle.core.options import MAX_SPECULATE

__all__ = ["CHOICE_WIDTH", "SETTINGS", "sample"]

_SCAN_BLOCK = 2048  # logits in one program of the scan
_MIN_GROUP = 32  # a cache line
_MAX_GROUPS = 4096  # one program holds them all in its registers
_MAX_CANDIDATES = 16384  # with more, each pass of a search reads the whole row
_TILE = 2048  # candidates in one load
_HISTORY_BLOCK = 1024


@triton.jit(do_not_specialize_on_alignment=["owners", "positions", "settings", "history"])
def scan_groups(
    logits,  # [rows, VOCAB]
    owners,  # [rows]
    positions,
    settings,  # [sequences, SETTINGS]
    history,
    summaries,  # [rows, 4, GROUPS]: largest logit, mass and best score relative to it, best's lane
    row_stride,
    VOCAB: tl.constexpr,
    SETTINGS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    owner = tl.load(owners + row)
    if owner < 0:
        return
    own = settings + owner * SETTINGS
    if tl.load(own + layout.IS_DEFERRED) != 0:
        return
    group = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    logits += row * row_stride
    values = tl.load(logits + ids, mask=ids < VOCAB, other=float("-inf"))
    bitmask_start = tl.load(own + layout.BITMASK_START)
    if bitmask_start < tl.load(own + layout.HISTORY_END):
        bitmask = (history + bitmask_start).to(tl.pointer_type(tl.int32))
        bits = tl.load(bitmask + (ids >> 5), mask=ids < VOCAB, other=0) >> (ids & 31)
        values = tl.where(bits & 1 != 0, values, float("-inf"))
        tl.store(logits + ids, values, mask=ids < VOCAB)  # for the search among candidates

    values = tl.where(values == values, values, float("inf"))  # a maximum would skip a NaN
    peaks = tl.max(values, 1)
    origins = tl.where(tl.abs(peaks) < float("inf"), peaks, 0.0)
    scale = tl.load(own + layout.INVERSE_TEMPERATURE).to(tl.float64, bitcast=True).to(tl.float32)
    scores = -tl.abs((origins[:, None] - values) * scale)
    masses = tl.sum(tl.exp(scores), 1)
    if tl.load(own + layout.SAMPLES) > tl.load(own + layout.TRUNCATES):
        scores += gumbel_noise(tl.load(own + layout.SEED_KEY), tl.load(positions + row) + 1, ids)
    best, lanes = tl.max(scores, 1, return_indices=True)
    summaries += row * 4 * GROUPS + group
    tl.store(summaries, peaks)
    tl.store(summaries + GROUPS, masses)
    tl.store(summaries + 2 * GROUPS, best)
    tl.store(summaries + 3 * GROUPS, lanes.to(tl.float32))


@triton.jit
def _max_gap(own, gaps, masses, total, GROUP: tl.constexpr):
    """Of the candidates. Also whether they leave out mass that top-p is a share of."""
    floats = own.to(tl.pointer_type(tl.float64))
    limit = tl.load(floats + layout.MAX_GAP).to(tl.float32)
    top_p = tl.load(floats + layout.TOP_P).to(tl.float32)
    truncates = tl.load(own + layout.TRUNCATES) != 0
    count = tl.load(own + tl.where(truncates, layout.TOP_K, layout.TOP_N))
    by_mass = (top_p < 1) & (count == 0) & (limit == layout.ANY_GAP)
    if by_mass | (count > 0):
        firsts, masses = tl.where(by_mass, tl.exp(-gaps), 1.0), tl.where(by_mass, masses, 0.0)
        goal = tl.where(by_mass, top_p * total, count.to(tl.float32))
        limit = truncation.sufficient_gap(gaps, firsts, masses, goal, limit, GROUP)
    return limit, by_mass


@triton.jit
def _truncate(own, candidates, last, total, by_mass, CAPACITY: tl.constexpr, TILE: tl.constexpr):
    """What top-k, top-p and typical-p keep in turn, as `truncation.draw` takes it."""
    floats = own.to(tl.pointer_type(tl.float64))
    top_k = tl.load(own + layout.TOP_K).to(tl.float32)
    top_p = tl.load(floats + layout.TOP_P).to(tl.float32)
    typical_p = tl.load(floats + layout.TYPICAL_P).to(tl.float32)
    if top_k > 0:
        cut = truncation.find_cut(candidates, last, 0.0, top_k, False, CAPACITY, TILE)
        last = tl.minimum(last, cut | truncation.ANY_ID)
    if top_p < 1:
        if not by_mass:
            total, _mean = truncation.mass_and_mean_gap(candidates, last, CAPACITY, TILE)
        cut = truncation.find_cut(candidates, last, 0.0, top_p * total, True, CAPACITY, TILE)
        last = tl.minimum(last, cut)
    mean, last_typical = 0.0, tl.cast(truncation.LAST_KEY, tl.int64)
    if typical_p < 1:
        total, mean = truncation.mass_and_mean_gap(candidates, last, CAPACITY, TILE)
        goal = typical_p * total
        last_typical = truncation.find_cut(candidates, last, mean, goal, True, CAPACITY, TILE)
    return last, mean, last_typical


@triton.jit(do_not_specialize_on_alignment=["owners", "positions", "settings"])
def choose_tokens(
    logits,  # [rows, VOCAB]
    owners,  # [rows]
    positions,
    settings,  # [sequences, SETTINGS]
    summaries,  # [rows, 4, GROUPS]
    lists,  # [rows, CAPACITY + GROUPS], scratch
    choices,  # [rows, WIDTH]
    row_stride,
    VOCAB: tl.constexpr,
    SETTINGS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    CAPACITY: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
):
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    choices += row * WIDTH
    tl.store(choices + lane, -1.0, mask=lane < WIDTH)
    owner = tl.load(owners + row)
    if owner < 0:
        return
    own = settings + owner * SETTINGS
    if tl.load(own + layout.IS_DEFERRED) != 0:
        return
    group = tl.arange(0, GROUPS)
    is_group = group < (VOCAB + GROUP - 1) // GROUP
    summaries += row * 4 * GROUPS
    peaks = tl.load(summaries + group, mask=is_group, other=float("-inf"))
    peak = tl.max(peaks)
    if tl.abs(peak) == float("inf"):
        return
    tl.debug_barrier()  # other threads will write over the line

    logits += row * row_stride
    scale = tl.load(own + layout.INVERSE_TEMPERATURE).to(tl.float64, bitcast=True).to(tl.float32)
    gaps = tl.abs((peak - peaks) * scale)
    masses = tl.load(summaries + GROUPS + group, mask=is_group, other=0.0) * tl.exp(-gaps)
    total = tl.sum(masses)
    scores = tl.load(summaries + 2 * GROUPS + group, mask=is_group, other=0.0) - gaps
    winner = tl.max(scores, 0, return_indices=True)[1]
    token = winner * GROUP + tl.load(summaries + 3 * GROUPS + winner).to(tl.int32)

    truncates, top_n = tl.load(own + layout.TRUNCATES) != 0, tl.load(own + layout.TOP_N)
    if truncates | (top_n > 0):
        max_gap, by_mass = _max_gap(own, gaps, masses, total, GROUP)
        lists += row * (CAPACITY + GROUPS)
        count = truncation.list_candidates(
            logits, lists, gaps, max_gap, peak, scale, VOCAB, GROUP, CAPACITY, TILE
        )
        candidates = (logits, lists, count, peak, scale)
        last = max_gap.to(tl.int32, bitcast=True).to(tl.int64) << 32 | truncation.ANY_ID
        kept = _truncate(own, candidates, last, total, by_mass, CAPACITY, TILE)
        if truncates:
            seed_key, position = tl.load(own + layout.SEED_KEY), tl.load(positions + row) + 1
            token, total = truncation.draw(candidates, kept, seed_key, position, CAPACITY, TILE)
        key, rank = tl.cast(-1, tl.int64), 1
        while (rank <= top_n) & (key < truncation.LAST_KEY):
            key = truncation.next_key(candidates, kept, key, CAPACITY, TILE)
            gap = (key >> 32).to(tl.int32).to(tl.float32, bitcast=True)
            if key < truncation.LAST_KEY:
                tl.store(choices + 2 * rank, key & truncation.ANY_ID)
                tl.store(choices + 2 * rank + 1, 0.0 - gap - tl.log(total))
            rank += 1
    tl.store(choices, token)
    tl.store(choices + 1, 0.0 - tl.abs((peak - tl.load(logits + token)) * scale) - tl.log(total))


def sample(
    logits: Tensor,  # [rows, vocab], float32
    tokens: Tensor,  # [rows], each node's own
    parents: Tensor,  # [rows], the parent's row, or -1 for a root
    owners: Tensor,  # [rows], the line of `settings`, or -1 for padding
    positions: Tensor,  # [rows], each node's logical position
    settings: Tensor,  # [sequences, SETTINGS], int64
    history: Tensor,  # [words], int64
) -> Tensor:
    """`[rows, CHOICE_WIDTH]` in float64. Bias, penalties and masks change `logits` in place.

    The token is -1 for padding, for a deferred sequence and for logits that are not finite.
    """
    rows, vocab_size = logits.shape
    assert logits.dtype == torch.float32 and logits.stride(1) == 1
    assert vocab_size < 1 << layout.COUNT_BITS.value and settings.shape[1] == SETTINGS
    choices = logits.new_empty(rows, CHOICE_WIDTH, dtype=torch.float64)
    if not rows:
        return choices
    padded = max(triton.next_power_of_2(vocab_size), _MIN_GROUP)
    group, block = max(padded // _MAX_GROUPS, _MIN_GROUP), min(padded, _SCAN_BLOCK)
    groups, capacity = padded // group, min(padded, _MAX_CANDIDATES)
    history = history.contiguous()
    shared: dict[str, Any] = {
        "logits": logits,
        "owners": owners.contiguous(),
        "positions": positions.contiguous(),
        "settings": settings.contiguous(),
        "row_stride": logits.stride(0),
        "VOCAB": vocab_size,
        "SETTINGS": SETTINGS,
    }
    apply_penalties[(rows,)](
        tokens=tokens.contiguous(),
        parents=parents.contiguous(),
        history=history,
        DEPTH=triton.next_power_of_2(MAX_SPECULATE),
        BLOCK=_HISTORY_BLOCK,
        num_warps=8,
        **shared,
    )
    shared |= {"summaries": logits.new_empty(rows, 4, groups), "GROUP": group, "GROUPS": groups}
    scan_groups[rows, triton.cdiv(vocab_size, block)](history=history, BLOCK=block, **shared)
    choose_tokens[(rows,)](
        lists=logits.new_empty(rows, capacity + groups, dtype=torch.int32),
        choices=choices,
        CAPACITY=capacity,
        TILE=min(padded, _TILE),
        WIDTH=CHOICE_WIDTH,
        LANES=triton.next_power_of_2(CHOICE_WIDTH),
        num_warps=16,
        maxnreg=128,  # or ptxas may spill to fit more programs, of which there are few
        **shared,
    )
    return choices

"""Logit bias, the penalties and `min_tokens` at each node of a tree, in place.

They touch only the tokens that a sequence's history names, so one program serves a whole row.
"""

import triton
import triton.language as tl

from tgi_eagle.backends.cuda.kernels import sampling_layout as layout

_ONE_COUNT = tl.constexpr(1 << layout.COUNT_BITS.value)
_ONE_ID = tl.constexpr(1 << 2 * layout.COUNT_BITS.value)


@triton.jit
def _penalized(values, counts, own, length):
    """`counts` are words of the history, and `own` is the sequence's line of settings."""
    floats = own.to(tl.pointer_type(tl.float64))
    repetition = tl.load(floats + layout.REPETITION_PENALTY).to(tl.float32)
    tgi_frequency = tl.load(floats + layout.TGI_FREQUENCY_PENALTY).to(tl.float32)
    frequency = tl.load(floats + layout.FREQUENCY_PENALTY).to(tl.float32)
    presence = tl.load(floats + layout.PRESENCE_PENALTY).to(tl.float32)
    in_all = ((counts & (_ONE_ID - 1)) >> layout.COUNT_BITS).to(tl.float32)
    in_answer = (counts & (_ONE_COUNT - 1)).to(tl.float32)
    # Rounded as on the host, so that the same tokens tie.
    values = tl.where(values < 0, values * repetition, tl.div_rn(values, repetition))
    values -= tl.div_rn(tgi_frequency * in_all, length.to(tl.float32))
    return values - tl.where(in_answer > 0, frequency * in_answer + presence, 0.0)


@triton.jit
def _path_tokens(tokens, parents, row, DEPTH: tl.constexpr):
    """`[DEPTH]`: the tokens from a row up to just below its root, then -1."""
    lane = tl.arange(0, DEPTH)
    path = tl.full([DEPTH], -1, tl.int32)
    parent = tl.load(parents + row).to(tl.int32)
    depth = 0
    while (parent >= 0) & (depth < DEPTH):
        path = tl.where(lane == depth, tl.load(tokens + row).to(tl.int32), path)
        row = parent
        parent = tl.load(parents + row).to(tl.int32)
        depth += 1
    return path


@triton.jit
def _counts_of(ids, history, start, end):
    """Each id's word among those from `start` to `end`, by binary search. 0 if it has none."""
    place = start + ids * 0
    step = end - start
    while step > 1:
        half = step // 2
        place = tl.where(
            tl.load(history + place + half) >> 2 * layout.COUNT_BITS <= ids, place + half, place
        )
        step -= half
    words = tl.load(history + place, mask=place < end, other=0)
    return tl.where(words >> 2 * layout.COUNT_BITS == ids, words, 0)


@triton.jit(
    do_not_specialize_on_alignment=[
        "tokens",
        "parents",
        "owners",
        "positions",
        "settings",
        "history",
    ]
)
def apply_penalties(
    logits,  # [rows, VOCAB]
    tokens,  # [rows]
    parents,
    owners,
    positions,
    settings,  # [sequences, SETTINGS]
    history,
    row_stride,
    VOCAB: tl.constexpr,
    SETTINGS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    owner = tl.load(owners + row)
    if owner < 0:
        return
    own = settings + owner * SETTINGS
    start, end = tl.load(own + layout.BIASES_START), tl.load(own + layout.COUNTS_START)
    stop_ids_end = tl.load(own + layout.BITMASK_START)
    penalizes = tl.load(own + layout.PENALIZES)
    if (start == stop_ids_end) & (penalizes == 0):
        return
    logits += row.to(tl.int64) * row_stride
    lane, length = tl.arange(0, BLOCK), tl.load(positions + row) + 1

    # The parts may name the same token in different threads, hence the barriers between them.
    while start < end:
        words = tl.load(history + start + lane, mask=start + lane < end, other=0)
        ids, biases = words >> 32, words.to(tl.int32).to(tl.float32, bitcast=True)
        live = (start + lane < end) & (ids < VOCAB)
        tl.store(logits + ids, tl.load(logits + ids, mask=live, other=0.0) + biases, mask=live)
        start += BLOCK
    tl.debug_barrier()

    start, end = end, tl.load(own + layout.STOP_IDS_START)
    if penalizes != 0:
        # The path's tokens have counts of their own at this node. Their logits are read before the
        # history's counts are applied, and written after.
        path = _path_tokens(tokens, parents, row, DEPTH)
        on_path = (path >= 0) & (path < VOCAB)
        repeats = tl.sum((path[:, None] == path[None, :]).to(tl.int32), 1)
        path_counts = _counts_of(path, history, start, end) + repeats * (_ONE_COUNT + 1)
        path_values = tl.load(logits + path, mask=on_path, other=0.0)
        tl.debug_barrier()
        while start < end:
            words = tl.load(history + start + lane, mask=start + lane < end, other=0)
            ids = words >> 2 * layout.COUNT_BITS
            live = (start + lane < end) & (ids < VOCAB)
            values = tl.load(logits + ids, mask=live, other=0.0)
            tl.store(logits + ids, _penalized(values, words, own, length), mask=live)
            start += BLOCK
        tl.debug_barrier()
        tl.store(logits + path, _penalized(path_values, path_counts, own, length), mask=on_path)
        tl.debug_barrier()

    start = end
    if length < tl.load(own + layout.MIN_LENGTH):
        while start < stop_ids_end:
            ids = tl.load(history + start + lane, mask=start + lane < stop_ids_end, other=VOCAB)
            tl.store(logits + ids, float("-inf"), mask=ids < VOCAB)
            start += BLOCK

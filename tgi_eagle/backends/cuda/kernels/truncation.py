"""Min-p, top-k, top-p and typical-p for one row, by bisection instead of a sort.

A token's key is the bits of its gap, then its id. Keys are in order of likelihood, with the lower
id first among equals, so what the first three filters leave is all keys up to a last one. Typical-p
does the same with the distance from the mean gap.

Only the candidates are searched: the tokens within a gap that is sure to hold all that is needed.
They travel as a tuple of the row's logits, their list, their number, the row's largest logit and
the inverse temperature.
"""

import triton
import triton.language as tl

from tgi_eagle.backends.cuda.kernels.noise import gumbel_noise

LAST_KEY = tl.constexpr(2**63 - 1)
ANY_ID = tl.constexpr(2**31 - 1)  # the bits of a key that hold the id

_GAP_BISECTIONS = tl.constexpr(13)  # eight for the exponent, and five to come within 3%


@triton.jit
def sufficient_gap(gaps, firsts, masses, goal, limit, GROUP: tl.constexpr):
    """A gap within which the tokens weigh at least `goal`, or else `limit`.

    For each group of tokens, it takes the likeliest one's gap and weight, and the weight of all.
    """
    low, high = 0, limit.to(tl.int32, bitcast=True)
    for _ in range(_GAP_BISECTIONS):
        middle = low + (high - low) // 2
        gap = middle.to(tl.float32, bitcast=True)
        # Each of a group's other tokens that lies beyond the gap weighs less than exp(-gap).
        at_least = tl.maximum(firsts, masses - (GROUP - 1) * tl.exp(-gap))
        suffices = tl.sum(tl.where(gaps <= gap, at_least, 0.0)) >= goal
        low, high = tl.where(suffices, low, middle), tl.where(suffices, middle, high)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def list_candidates(
    logits,
    lists,  # [CAPACITY + GROUPS], room for the tokens and for their groups
    group_gaps,  # [GROUPS]
    max_gap,
    peak,
    scale,
    VOCAB: tl.constexpr,
    GROUP: tl.constexpr,
    CAPACITY: tl.constexpr,
    TILE: tl.constexpr,
):
    """Returns how many tokens lie within `max_gap`. Any count above `CAPACITY` stands for all."""
    is_near = (group_gaps <= max_gap).to(tl.int32)
    groups, end = lists + CAPACITY, tl.sum(is_near) * GROUP
    tl.store(groups + tl.cumsum(is_near, 0) - 1, tl.arange(0, is_near.shape[0]), mask=is_near != 0)
    tl.debug_barrier()
    start, count = 0, 0
    while (start < end) & (count <= CAPACITY):
        place = start + tl.arange(0, TILE)
        ids = tl.load(groups + place // GROUP, mask=place < end, other=0) * GROUP + place % GROUP
        values = tl.load(logits + ids, mask=(place < end) & (ids < VOCAB), other=float("-inf"))
        is_kept = (tl.abs((peak - values) * scale) <= max_gap).to(tl.int32)
        at = count + tl.cumsum(is_kept, 0) - 1
        tl.store(lists + at, ids, mask=(is_kept != 0) & (at < CAPACITY))
        count += tl.sum(is_kept)
        start += TILE
    tl.debug_barrier()
    return tl.where(count <= CAPACITY, count, VOCAB)


@triton.jit
def _load(candidates, start, mean, CAPACITY: tl.constexpr, TILE: tl.constexpr):
    """A tile's ids and gaps, and their keys by likelihood and by distance from `mean`."""
    logits, listed, count, peak, scale = candidates
    place = start + tl.arange(0, TILE)
    ids = place
    if count <= CAPACITY:
        ids = tl.load(listed + place, mask=place < count, other=0)
    values = tl.load(logits + ids, mask=place < count, other=float("-inf"))
    gaps = tl.abs((peak - values) * scale)
    keys = gaps.to(tl.int32, bitcast=True).to(tl.int64) << 32 | ids
    typical_keys = tl.abs(gaps - mean).to(tl.int32, bitcast=True).to(tl.int64) << 32 | ids
    return ids, gaps, keys, typical_keys


@triton.jit
def find_cut(
    candidates, last, mean, goal, BY_MASS: tl.constexpr, CAPACITY: tl.constexpr, TILE: tl.constexpr
):
    """The first key, by distance from `mean`, up to which the tokens' mass or number is `goal`.

    Only the tokens up to the key `last` count. If they fall short, it is `LAST_KEY`.
    """
    low, high = tl.cast(0, tl.int64), tl.cast(LAST_KEY, tl.int64)
    while low < high:
        middle = low + (high - low) // 2
        # Each bound moves on to a key that exists, so the passes go with the log of their number.
        total, below, above = 0.0, low, high
        start = 0
        while start < candidates[2]:
            _ids, gaps, keys, order = _load(candidates, start, mean, CAPACITY, TILE)
            order = tl.where(keys <= last, order, LAST_KEY)
            is_in = order <= middle
            total += tl.sum(tl.where(is_in, tl.exp(-gaps) if BY_MASS else 1.0, 0.0))
            below = tl.maximum(below, tl.max(tl.where(is_in, order, 0)))
            above = tl.minimum(above, tl.min(tl.where(is_in, LAST_KEY, order)))
            start += TILE
        low, high = tl.where(total >= goal, low, above), tl.where(total >= goal, below, high)
    return high


@triton.jit
def mass_and_mean_gap(candidates, last, CAPACITY: tl.constexpr, TILE: tl.constexpr):
    """Of the tokens up to the key `last`."""
    mass, moment, start = 0.0, 0.0, 0
    while start < candidates[2]:
        _ids, gaps, keys, _order = _load(candidates, start, 0.0, CAPACITY, TILE)
        weights = tl.where(keys <= last, tl.exp(-gaps), 0.0)
        mass += tl.sum(weights)
        moment += tl.sum(weights * tl.where(keys <= last, gaps, 0.0))
        start += TILE
    return mass, moment / mass


@triton.jit
def draw(candidates, kept, seed_key, position, CAPACITY: tl.constexpr, TILE: tl.constexpr):
    """A sample from the kept tokens, and their mass.

    `kept` is the last key by likelihood, the mean gap, and the last key by distance from that.
    """
    last, mean, last_typical = kept
    token, best, mass, start = 0, float("-inf"), 0.0, 0
    while start < candidates[2]:
        ids, gaps, keys, order = _load(candidates, start, mean, CAPACITY, TILE)
        scores = tl.where((keys <= last) & (order <= last_typical), -gaps, float("-inf"))
        mass += tl.sum(tl.exp(scores))
        scores += gumbel_noise(seed_key, position, ids)
        score = tl.max(scores)
        token = tl.where(score > best, tl.min(tl.where(scores == score, ids, ANY_ID)), token)
        best = tl.maximum(best, score)
        start += TILE
    return token, mass


@triton.jit
def next_key(candidates, kept, previous, CAPACITY: tl.constexpr, TILE: tl.constexpr):
    """The likeliest kept token's after the key `previous`, or else `LAST_KEY`."""
    last, mean, last_typical = kept
    found, start = tl.cast(LAST_KEY, tl.int64), 0
    while start < candidates[2]:
        _ids, _gaps, keys, order = _load(candidates, start, mean, CAPACITY, TILE)
        is_left = (keys > previous) & (keys <= last) & (order <= last_typical)
        found = tl.minimum(found, tl.min(tl.where(is_left, keys, LAST_KEY)))
        start += TILE
    return found

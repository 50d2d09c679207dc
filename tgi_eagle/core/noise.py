"""Counter-based Gumbel noise: a pure function of seed, logical position and token id.

The argmax of logits plus this noise is a sample from their softmax. Since there is no generator
state, the sample does not depend on the batch, the tree or the draft.
"""

from torch import Tensor

_BELOW_ONE = 1 - 2.0**-24


def signed(number: int) -> int:
    """The low 64 bits, as the int64 that PyTorch computes with."""
    return (number + 2**63) % 2**64 - 2**63


_GOLDEN_GAMMA = signed(0x9E3779B97F4A7C15)
_ROUNDS = ((30, signed(0xBF58476D1CE4E5B9)), (27, signed(0x94D049BB133111EB)), (31, 1))


def _split_mix(keys: int, counters: Tensor) -> Tensor:
    """The outputs numbered `counters` of the SplitMix64 streams that start at `keys`."""
    bits = (counters + 1).mul_(_GOLDEN_GAMMA) + keys
    for shift, factor in _ROUNDS:
        bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if factor != 1:
            bits *= factor
    return bits


def _split_mix_one(key: int, counter: int) -> int:
    bits = ((counter + 1) * _GOLDEN_GAMMA + key) % 2**64
    for shift, factor in _ROUNDS:
        bits = (bits ^ bits >> shift) * factor % 2**64
    return signed(bits)


def seed_key(seed: int) -> int:
    return _split_mix_one(seed, 0)


def position_key(seed: int, position: int) -> int:
    return _split_mix_one(seed_key(seed), position)


def gumbel_noise(seed: int, position: int, token_ids: Tensor) -> Tensor:
    """Noise `[tokens]` for the candidates `token_ids` `[tokens]` at one logical position."""
    bits = _split_mix(position_key(seed, position), token_ids)
    bits.bitwise_right_shift_(1).bitwise_and_(2**63 - 1)
    # The winners come from uniforms near zero, where float32 is at its most precise.
    uniform = bits.bitwise_or_(1).float().mul_(2.0**-63).clamp_(max=_BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()

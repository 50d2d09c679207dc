"""Counter-based Gumbel noise: a pure function of seed, logical position and token id.

The argmax of logits plus this noise is a sample from their softmax. Since there is no generator
state, the sample does not depend on the batch, the tree or the draft.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def _split_mix(keys: NDArray[np.uint64], counters: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The outputs numbered `counters` of the SplitMix64 streams that start at `keys`."""
    bits = (counters + np.uint64(1)) * _GOLDEN_GAMMA + keys
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def gumbel_noise(seed: int, position: int, token_ids: Tensor) -> Tensor:
    """Noise `[tokens]` for the candidates `token_ids` `[tokens]` at one logical position."""
    seed_key = _split_mix(np.array([seed], np.uint64), np.zeros(1, np.uint64))
    position_key = _split_mix(seed_key, np.array([position], np.uint64))
    bits = _split_mix(position_key, token_ids.numpy().view(np.uint64))
    # The winners come from uniforms near zero, where float32 is at its most precise.
    uniform = ((bits >> np.uint64(1)) | np.uint64(1)).view(np.int64).astype(np.float32) * 2.0**-63
    return torch.from_numpy(np.minimum(uniform, _BELOW_ONE)).neg_().log1p_().neg_().log_().neg_()

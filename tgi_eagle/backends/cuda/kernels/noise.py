"""The keyed Gumbel noise of core/noise.py, for use inside kernels.

The uniform numbers have the same bits. Their logarithms may differ in the last place.
"""

import triton
import triton.language as tl


@triton.jit
def split_mix(keys, counters):
    """The outputs numbered `counters` of the SplitMix64 streams that start at `keys`."""
    bits = (counters + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + keys.to(tl.uint64)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def gumbel_noise(seed_keys, positions, token_ids):
    """Float32 noise. The three arguments are broadcast together."""
    bits = split_mix(split_mix(seed_keys, positions), token_ids)
    uniform = tl.minimum(((bits >> 1) | 1).to(tl.float32) * 2.0**-63, 1 - 2.0**-24)
    # The winners come from uniforms near zero, and Triton's interpreter has no log1p. The ratio
    # log(rest) / (rest - 1) changes so slowly that the rounding of `rest` does not matter to it.
    rest = tl.minimum(1.0 - uniform, 1 - 2.0**-24)
    return -tl.log(uniform * (tl.log(rest) / (rest - 1.0)))

"""What a draft from so many tokens can be expected to give. This imports nothing heavy."""

import math
from itertools import pairwise

from tgi_eagle.core.options import USUAL_SPECULATE

# Answer tokens that a new draft learnt from, and its tokens a step at USUAL_SPECULATE nodes on the
# held-out pictures. Measured on SmolVLM-256M, by integration/bench_training.py.
MEASURED = ((974, 1.07), (3_509, 1.27), (18_052, 1.66), (71_082, 1.99), (1_728_305, 2.79))

TOO_FEW_TOKENS = 30_000
GOOD_TOKENS = 80_000
BREAK_EVEN = 1.3  # tokens a step; a step with a draft takes about that many plain ones


def expected_tokens_per_step(tokens: float) -> float:
    """Linear in the logarithm of the tokens between measurements, and level beyond them."""
    if tokens <= MEASURED[0][0]:
        return MEASURED[0][1]
    for (fewer, low), (more, high) in pairwise(MEASURED):
        if tokens <= more:
            return low + (high - low) * math.log(tokens / fewer) / math.log(more / fewer)
    return MEASURED[-1][1]


def describe_expectation(tokens: float) -> str:
    return (
        f"From so many, expect roughly {expected_tokens_per_step(tokens):.1f} tokens a step "
        f"at --speculate {USUAL_SPECULATE}."
    )

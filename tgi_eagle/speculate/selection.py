"""Node selection: how many candidate nodes are worth their rows in a step.

A node adds its probability of being accepted, in tokens. Its row costs the tokens that the server
would have made in the time that the row takes.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple


class Selection(NamedTuple):
    nodes: int
    gain: float  # in tokens, over a step with none of them


def select_nodes(
    probs: Sequence[float], seconds: Sequence[float], token_rate: float, min_nodes: int = 0
) -> Selection:
    """How many to take from the start of `probs`, in which the likeliest come first.

    `seconds[n]` is the time of the step with n of them, and `token_rate` is in tokens a second.
    """
    plain_seconds, tokens = seconds[0], accumulate(probs, initial=0.0)
    gains = [
        added - token_rate * (taken - plain_seconds)
        for added, taken in zip(tokens, seconds, strict=True)
    ]
    gain = max(gains[min_nodes:])
    return Selection(gains.index(gain, min_nodes), gain)

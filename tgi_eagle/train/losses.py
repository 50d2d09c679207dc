"""How far a draft's distribution is from the target's, row by row."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.train.settings import Loss

_KL_DECAY = 3.0  # how quickly KL gives way as the distributions come to overlap


def cross_entropy(logits: Tensor, teacher: Tensor) -> Tensor:
    """`[rows, draft vocab]` and the target's probabilities over the same tokens, to `[rows]`."""
    return functional.cross_entropy(logits, teacher, reduction="none")


def acceptance(logits: Tensor, teacher: Tensor) -> Tensor:
    """The LK hybrid: the chance of rejection, with KL standing in while that has weak gradients."""
    logprobs = logits.log_softmax(1)
    overlap = torch.minimum(logprobs.exp(), teacher).sum(1)
    divergence = functional.kl_div(logprobs, teacher, reduction="none").sum(1)
    return torch.lerp(1 - overlap, divergence, (-_KL_DECAY * overlap.detach()).exp())


LOSSES: dict[Loss, Callable[[Tensor, Tensor], Tensor]] = {
    "cross-entropy": cross_entropy,
    "acceptance": acceptance,
}

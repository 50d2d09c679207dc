"""How far a draft's distribution is from the target's, row by row.

Each loss states its own gradient. Autograd would make half a dozen arrays of the logits' size,
and on a CPU their trips through memory cost as much as the output head.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.train.settings import Loss

_KL_DECAY = 3.0  # how quickly KL gives way as the distributions come to overlap
_CPU_BLOCK_ELEMENTS = 1 << 16  # a block's arrays then stay in a core's cache

# From the draft's log-probabilities and the target's probabilities, to the losses `[rows]` and
# their gradients by the logits.
_Measure = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def cross_entropy(logits: Tensor, teacher: Tensor) -> Tensor:
    """`[rows, draft vocab]` and the target's probabilities over the same tokens, to `[rows]`."""
    return _measured(logits, teacher, _cross_entropy)


def acceptance(logits: Tensor, teacher: Tensor) -> Tensor:
    """The LK hybrid: the chance of rejection, with KL standing in while that has weak gradients."""
    return _measured(logits, teacher, _acceptance)


def _cross_entropy(logprobs: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    return -(logprobs * teacher).sum(1), logprobs.exp().sub_(teacher)


def _acceptance(logprobs: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    probs = logprobs.exp()
    excess = probs - teacher  # the gradient of KL
    overlap = torch.minimum(probs, teacher).sum(1)
    teacher_logprobs = teacher.clamp(min=torch.finfo(teacher.dtype).tiny).log_()
    divergence = teacher_logprobs.sub_(logprobs).mul_(teacher).sum(1)
    kl_share = (-_KL_DECAY * overlap).exp()  # a constant, to the gradient
    # The chance of rejection is half the sum of |excess|.
    signed = excess.sign().mul_(probs)
    rejection = signed.addcmul_(probs, signed.sum(1, keepdim=True), value=-1).mul_(0.5)
    return torch.lerp(1 - overlap, divergence, kl_share), rejection.lerp_(excess, kl_share[:, None])


class _LossWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, teacher: Tensor, measure: _Measure) -> Tensor:
        rows = max(1, len(logits))
        if logits.is_cpu:
            rows = max(1, torch.get_num_threads() * _CPU_BLOCK_ELEMENTS // logits.shape[1])
        losses, gradients = teacher.new_empty(len(logits)), torch.empty_like(logits)
        for start in range(0, len(logits), rows):
            block = slice(start, start + rows)
            logprobs = logits[block].log_softmax(1, dtype=teacher.dtype)
            losses[block], gradients[block] = measure(logprobs, teacher[block])
        context.save_for_backward(gradients)
        return losses

    @staticmethod
    def backward(context: Any, *row_weights: Tensor) -> tuple[Tensor, None, None]:
        # In place, so autograd refuses a second backward pass.
        (gradients,) = context.saved_tensors
        # With mixed types, a CPU would convert the whole array and back.
        weights = row_weights[0].to(gradients.dtype)
        return gradients.mul_(weights[:, None]), None, None


def _measured(logits: Tensor, teacher: Tensor, measure: _Measure) -> Tensor:
    losses: Tensor = _LossWithGradient.apply(logits, teacher, measure)
    return losses


LOSSES: dict[Loss, Callable[[Tensor, Tensor], Tensor]] = {
    "cross-entropy": cross_entropy,
    "acceptance": acceptance,
}

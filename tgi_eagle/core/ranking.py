"""Top-k log-probabilities and Gumbel noise for one row of logits, on the host."""

import math

import torch
from torch import Tensor

from tgi_eagle.core.noise import gumbel_noise


class LogitsOps:
    """In PyTorch. A backend may bring faster ones."""

    def top_k_logprobs(
        self, logits: Tensor, count: int, temperature: float = 1.0
    ) -> list[tuple[int, float]]:
        """Up to `count` indices of `[tokens]` that have a chance, with their log-probabilities.

        Logits that are not finite give none. Asked for one, it gives the first of equals.
        """
        best = int(logits.numpy().argmax())  # the first NaN, if there is one
        logprobs = ((logits - logits[best]) / temperature).log_softmax(0)
        indices = [best] if count == 1 else logits.topk(min(count, len(logits))).indices.tolist()
        pairs = zip(indices, logprobs[indices].tolist(), strict=True)
        return [(index, logprob) for index, logprob in pairs if logprob > -math.inf]

    def add_gumbel_noise(
        self, logits: Tensor, temperature: float, seed: int, position: int, token_ids: Tensor | None
    ) -> Tensor:
        """Scores whose argmax is a sample. Without `token_ids`, the indices are the ids."""
        token_ids = torch.arange(len(logits)) if token_ids is None else token_ids
        return (logits - logits.max()) / temperature + gumbel_noise(seed, position, token_ids)

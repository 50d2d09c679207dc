"""A draft's trainable weights, its loss and its optimisers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.drafts.checkpoint import Draft
from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.drafts.eagle3 import Eagle3Network
from tgi_eagle.shims.target import Target
from tgi_eagle.train.features import Features
from tgi_eagle.train.muon import Muon
from tgi_eagle.train.unroll import Prediction, collate, unroll

_STEP_DECAY = 0.8  # a deeper guess counts only if the earlier ones were right
_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0


class Learner:
    """The head is the target's own rows for `token_ids`, frozen, so it need not be stored."""

    def __init__(self, config: DraftConfig, token_ids: Tensor, target: Target, seed: int) -> None:
        self._config = config
        self._token_ids = token_ids
        self._target = target
        self._head = target.head.read_weight()[token_ids].float()
        self._weights = _initial_weights(config, target, seed)
        matrices = [weight for weight in self._weights.values() if weight.ndim == 2]
        norms = [weight for weight in self._weights.values() if weight.ndim == 1]
        self._optimisers = [
            Muon(matrices, lr=0.0, weight_decay=_WEIGHT_DECAY),
            torch.optim.AdamW(norms, lr=0.0, betas=(0.9, 0.95), weight_decay=0.0),
        ]

    def learn(self, samples: Sequence[Features], steps: int, learning_rate: float) -> float:
        """One update, by cross-entropy against the target's distributions. Returns the loss."""
        teacher_logits, predictions = self._predict(samples, steps)
        teacher = teacher_logits.softmax(1)
        total = torch.zeros(())
        for step, (logits, labels, valid) in enumerate(predictions):
            losses = functional.cross_entropy(logits, teacher[labels], reduction="none")
            total = total + _STEP_DECAY**step * (losses * valid).mean()
        total = total / sum(_STEP_DECAY**step for step in range(steps))
        total.backward()
        torch.nn.utils.clip_grad_norm_(self._weights.values(), _MAX_GRADIENT_NORM)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate
            optimiser.step()
            optimiser.zero_grad()
        return total.item()

    @torch.no_grad()
    def agreement(self, batches: Iterable[Sequence[Features]], steps: int) -> list[float]:
        """For each step, how often the draft's favourite is the target's, in its vocabulary."""
        hits, totals = torch.zeros(steps), torch.zeros(steps)
        for samples in batches:
            teacher_logits, predictions = self._predict(samples, steps)
            favourites = teacher_logits.argmax(1)
            for step, (logits, labels, valid) in enumerate(predictions):
                hits[step] += (logits.argmax(1) == favourites[labels])[valid].sum()
                totals[step] += valid.sum()
        return (hits / totals.clamp(min=1)).tolist()

    def draft(self) -> Draft:
        tensors = {name: weight.detach().bfloat16() for name, weight in self._weights.items()}
        return Draft(self._config, tensors, self._token_ids)

    def state(self) -> dict[str, Any]:
        return {
            "weights": {name: weight.detach() for name, weight in self._weights.items()},
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name, weight in self._weights.items():
            weight.data.copy_(state["weights"][name])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)

    def _predict(
        self, samples: Sequence[Features], steps: int
    ) -> tuple[Tensor, Iterable[Prediction]]:
        batch = collate(samples, self._config, self._target.decoder.embed)
        network = Eagle3Network(self._config, self._weights, self._head, ReferenceBackend())
        return self._target.head.capped(batch.final @ self._head.T), unroll(network, batch, steps)


def _initial_weights(config: DraftConfig, target: Target, seed: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: torch.randn(shape, generator=generator) * 0.5 * shape[1] ** -0.5
        if len(shape) == 2
        else torch.ones(shape)
        for name, shape in config.tensor_shapes().items()
    }
    weights["norm.weight"] = target.head.norm.weight.clone()  # the scale that the head expects
    return {name: weight.requires_grad_() for name, weight in weights.items()}

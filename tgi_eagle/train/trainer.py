"""A draft's trainable weights, its loss and its optimisers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.drafts.config import EMBEDDINGS, HEAD
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.dspark import CONFIDENCE, MARKOV_OUTPUT, MARKOV_TABLE
from tgi_eagle.loading.target import Target
from tgi_eagle.train.features import Features
from tgi_eagle.train.muon import Muon
from tgi_eagle.train.objective import Objective
from tgi_eagle.train.settings import TrainSettings

_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0
# Muon suits the matrices between hidden states, and not those with a row for each token.
_NOT_FOR_MUON = (HEAD, MARKOV_TABLE, f"{MARKOV_OUTPUT}.weight", f"{CONFIDENCE}.weight")


class Trainer:
    """Embeddings stay frozen, and so do output heads unless `train_head` is set."""

    def __init__(
        self,
        start: Draft,
        target: Target,
        settings: TrainSettings,
        world: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._objective = Objective(start, target, settings)
        self._start, self._target, self._world = start, target, world
        self._device = device = target.backend.device
        asked = settings.mixed_precision
        self._is_mixed = target.backend.is_async if asked is None else asked
        self._tensors = {
            name: tensor.to(device, torch.float32, copy=True)
            for name, tensor in start.tensors_with_head(target).items()
        }
        self._weights = {
            name: tensor.requires_grad_()
            for name, tensor in self._tensors.items()
            if name != EMBEDDINGS and (settings.train_head or not name.endswith(HEAD))
        }
        matrices = {
            n: w for n, w in self._weights.items() if w.ndim == 2 and not n.endswith(_NOT_FOR_MUON)
        }
        others = [weight for name, weight in self._weights.items() if name not in matrices]
        self._optimisers = [
            Muon(matrices.values(), lr=0.0, weight_decay=_WEIGHT_DECAY, world=world),
            torch.optim.AdamW(others, lr=0.0, betas=(0.9, 0.95), weight_decay=0.0),
        ]

    def learn(
        self, samples: Sequence[Features], batch_tokens: int, learning_rate: float, update: int
    ) -> float:
        """One update, from this rank's share of a batch. Returns the whole batch's loss."""
        device = self._device
        autocast = torch.autocast(device.type, torch.bfloat16, self._is_mixed)
        loss = torch.zeros((), device=device)
        if samples:
            with autocast:
                loss = self._objective(self._tensors, samples, update) / batch_tokens
            loss.backward()
        for weight in self._weights.values():
            weight.grad = self._world.all_reduce(
                torch.zeros_like(weight) if weight.grad is None else weight.grad
            )
        torch.nn.utils.clip_grad_norm_(self._weights.values(), _MAX_GRADIENT_NORM)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate
            with autocast:  # for Muon's products
                optimiser.step()
            optimiser.zero_grad()
        return self._world.all_reduce(loss.detach()).item()

    def draft(self) -> Draft:
        trained = {name: w.detach().bfloat16().cpu() for name, w in self._weights.items()}
        target = {"target_model_id": self._target.model_id}
        target["target_fingerprint"] = self._target.fingerprint
        config = self._start.config.model_copy(update=target)
        return replace(self._start, config=config, tensors=self._start.tensors | trained)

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

"""A draft's trainable weights, its loss and its optimisers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.drafts.config import EMBEDDINGS, HEAD
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import KINDS
from tgi_eagle.drafts.kinds.base import Predictions, TrainingBatch
from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork
from tgi_eagle.loading.target import Target
from tgi_eagle.train.features import Features
from tgi_eagle.train.losses import LOSSES
from tgi_eagle.train.muon import Muon
from tgi_eagle.train.settings import TrainSettings
from tgi_eagle.train.unroll import Answers, unroll

_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0


class Trainer:
    """Embeddings stay frozen, and so do output heads unless `train_head` is set."""

    def __init__(
        self,
        start: Draft,
        target: Target,
        settings: TrainSettings,
        world: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        kind = KINDS[start.config.kind]
        if kind.predict is None:
            raise SetupError(f"a draft of kind {start.config.kind} can be served, but not trained")
        if settings.mix_hidden_states and not kind.unrolls:
            raise SetupError("--mix-hidden-states applies to EAGLE drafts only")
        self._predict = kind.predict
        self._start, self._target, self._settings, self._world = start, target, settings, world
        device = target.backend.device
        self._backend = ReferenceBackend(device)
        asked = settings.mixed_precision
        self._is_mixed = target.backend.is_async if asked is None else asked
        self._teacher_head = target.read_head(start.token_ids).to(device).float()
        self._tensors = {
            name: tensor.to(device, torch.float32, copy=True)
            for name, tensor in start.tensors_with_head(target).items()
        }
        self._weights = {
            name: tensor.requires_grad_()
            for name, tensor in self._tensors.items()
            if name != EMBEDDINGS and (settings.train_head or not name.endswith(HEAD))
        }
        matrices = {n: w for n, w in self._weights.items() if w.ndim == 2 and not n.endswith(HEAD)}
        others = [weight for name, weight in self._weights.items() if name not in matrices]
        self._optimisers = [
            Muon(matrices.values(), lr=0.0, weight_decay=_WEIGHT_DECAY, world=world),
            torch.optim.AdamW(others, lr=0.0, betas=(0.9, 0.95), weight_decay=0.0),
        ]

    def learn(
        self, samples: Sequence[Features], batch_tokens: int, learning_rate: float, update: int
    ) -> float:
        """One update, from this rank's share of a batch. Returns the whole batch's loss."""
        device = self._backend.device
        autocast = torch.autocast(device.type, torch.bfloat16, self._is_mixed)
        loss = torch.zeros((), device=device)
        if samples:
            with autocast:
                loss = self._loss(samples, update) / batch_tokens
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

    def _loss(self, samples: Sequence[Features], update: int) -> Tensor:
        """Summed over the rows, and averaged over the depths by their decaying weights."""
        answers = Answers.of(samples, self._backend.device)
        measure, decay = LOSSES[self._settings.loss], self._settings.loss_decay
        teacher_logits = (answers.after @ self._teacher_head.T).float()
        teacher = self._target.decoder.capped(teacher_logits).softmax(1)
        draft = replace(self._start, tensors=self._tensors)
        batch = TrainingBatch(
            backend=self._backend,
            final_states=answers.before,
            unroll=partial(self._unroll, samples, answers, update),
        )
        terms, weights = [], 0.0
        for depth, logits in self._predict(draft, self._target, batch):
            losses = measure(logits, teacher[answers.ahead(depth)] if depth else teacher)
            terms.append(decay**depth * (losses * (answers.room >= depth)).sum())
            weights += decay**depth
        return torch.stack(terms).sum() / weights

    def _unroll(
        self, samples: Sequence[Features], answers: Answers, update: int, network: EagleNetwork
    ) -> Predictions:
        settings = self._settings

        def takes_true_state(step: int) -> Tensor:
            # Drawn by the sample, so that it does not matter which rank has it.
            keys = ([settings.seed, update, step, int(s.subject, 16)] for s in samples)
            draws = [
                np.random.default_rng(key).random(len(sample.answer_positions))
                for key, sample in zip(keys, samples, strict=True)
            ]
            chosen = np.concatenate(draws) < settings.mix_hidden_states
            return torch.from_numpy(chosen).to(self._backend.device)

        mixing = takes_true_state if settings.mix_hidden_states else None
        rotary = network.config.rotary()
        return unroll(network, rotary, samples, answers, settings.unroll_steps, mixing)

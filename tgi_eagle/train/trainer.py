"""A draft's trainable weights, its loss and its optimisers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.core.ranks import split_group
from tgi_eagle.drafts.config import EMBEDDINGS, HEAD
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.dspark import CONFIDENCE, MARKOV_OUTPUT, MARKOV_TABLE
from tgi_eagle.loading.target import Target
from tgi_eagle.train.features import Features
from tgi_eagle.train.muon import Muon, ShardedMuon
from tgi_eagle.train.objective import Objective
from tgi_eagle.train.settings import DATA_PARALLEL, Parallelism, TrainSettings
from tgi_eagle.train.weights import TrainedWeights

_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0
# Muon suits the matrices between hidden states, and not those with a row for each token.
_NOT_FOR_MUON = (HEAD, MARKOV_TABLE, f"{MARKOV_OUTPUT}.weight", f"{CONFIDENCE}.weight")


class Trainer:
    """Embeddings stay frozen, and so do output heads unless `train_head` is set.

    Every rank of `world` must make the same calls. Only rank 0's draft and state have the weights.
    """

    def __init__(
        self,
        start: Draft,
        target: Target,
        settings: TrainSettings,
        world: ProcessGroup = SINGLE_PROCESS,
        parallelism: Parallelism = DATA_PARALLEL,
    ) -> None:
        self._context_size = parallelism.context_parallel_size
        self._objective = Objective(start, target, settings, split_group(world, self._context_size))
        self._target, self._world = target, world
        self._device = device = target.backend.device
        asked = settings.mixed_precision
        self._is_mixed = target.backend.is_async if asked is None else asked
        trained, self._frozen = {}, {}
        for name, tensor in start.tensors_with_head(target).items():
            if name == EMBEDDINGS:  # only rows of it are read, so it need not be widened
                self._frozen[name] = tensor.to(device)
            elif settings.train_head or not name.endswith(HEAD):
                trained[name] = tensor
            elif name in start.tensors:
                self._frozen[name] = tensor.to(device, torch.float32)
            else:
                self._frozen[name] = self._objective.teacher_head
        # It lets go of the first weights, but keeps their order, which a state depends on.
        kept = {n: torch.empty(0) if n in trained else t for n, t in start.tensors.items()}
        self._start = replace(start, tensors=kept)

        matrices = [n for n, w in trained.items() if w.ndim == 2 and not n.endswith(_NOT_FOR_MUON)]
        others = [name for name in trained if name not in matrices]
        muon: Callable[..., Muon] = Muon
        self._weights: TrainedWeights
        if parallelism.fsdp:
            from tgi_eagle.train.fsdp import ShardedWeights  # slow to import

            self._weights = sharded = ShardedWeights(trained, device, world, self._is_mixed)
            muon = partial(ShardedMuon, shards=[sharded.shards[name] for name in matrices])
        else:
            self._weights = TrainedWeights(trained, device, world)
        own = self._weights.own
        self._optimisers = [
            muon([own[name] for name in matrices], 0.0, _WEIGHT_DECAY, world),
            torch.optim.AdamW([own[name] for name in others], 0.0, (0.9, 0.95), weight_decay=0.0),
        ]
        self._names = [matrices, others]  # of each optimiser's weights

    def own_samples(self, lengths: Sequence[int]) -> list[int]:
        """Which of a batch's samples this rank gets. Ranks that split rows get the same ones."""
        groups = ProcessGroup(size=self._world.size // self._context_size)
        own = self._world.rank // self._context_size
        return [index for index, owner in enumerate(groups.share_out(lengths)) if owner == own]

    def learn(
        self, samples: Sequence[Features], batch_tokens: int, learning_rate: float, update: int
    ) -> float:
        """One update, from this rank's share of a batch. Returns the whole batch's loss."""

        def own_loss(weights: Mapping[str, Tensor], backend: Backend) -> Tensor:
            tensors = {**self._frozen, **weights}
            return self._objective(tensors, samples, update, backend) / batch_tokens

        autocast = torch.autocast(self._device.type, torch.bfloat16, self._is_mixed)
        with autocast:
            loss = self._weights.loss(own_loss)
        self._weights.backward(loss)
        self._weights.clip_gradients(_MAX_GRADIENT_NORM)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate
            with autocast:  # for Muon's products
                optimiser.step()
            optimiser.zero_grad()
        return self._world.all_reduce(loss.detach()).item()

    def draft(self) -> Draft:
        weights = self._weights
        trained = {name: weights.whole(name, w).bfloat16().cpu() for name, w in weights.own.items()}
        target = {"target_model_id": self._target.model_id}
        target["target_fingerprint"] = self._target.fingerprint
        config = self._start.config.model_copy(update=target)
        return replace(self._start, config=config, tensors=self._start.tensors | trained)

    def state(self) -> dict[str, Any]:
        """Of whole tensors, so that any number of ranks can restore it."""
        weights = self._weights
        return {
            "weights": {name: weights.whole(name, own) for name, own in weights.own.items()},
            "optimisers": [
                _converted(optimiser.state_dict(), names, weights.whole)
                for optimiser, names in zip(self._optimisers, self._names, strict=True)
            ],
        }

    def restore(self, state: dict[str, Any]) -> None:
        """It copies what it needs, so `state` may be mapped from a file."""

        def own_copy(name: str, whole: Tensor) -> Tensor:
            return self._weights.part(whole).to(self._device, copy=True)

        for name, own in self._weights.own.items():
            own.data.copy_(self._weights.part(state["weights"][name]))
        optimisers = zip(self._optimisers, self._names, state["optimisers"], strict=True)
        for optimiser, names, saved in optimisers:
            optimiser.load_state_dict(_converted(saved, names, own_copy))


def _converted(
    saved: dict[str, Any], names: list[str], convert: Callable[[str, Tensor], Tensor]
) -> dict[str, Any]:
    """An optimiser's state, with `convert` applied to each tensor that has a weight's shape."""
    state = {
        index: {
            key: convert(names[index], value) if value.ndim else value.clone()
            for key, value in values.items()
        }
        for index, values in saved["state"].items()
    }
    return saved | {"state": state}

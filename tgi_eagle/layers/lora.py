"""LoRA adapters, any mix of them in one step.

`W x + B (A x)` is a second product beside the base weight's. All adapters' A are stacked, and so
are their B. A row keeps only its own adapter's part of `A x`, so the others add exact zeros.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Activation, Backend, Linear, Norm, Projection
from tgi_eagle.backends.weight_types import DenseWeight

_ALIGNMENT = 8  # of a matrix's width, for a GPU's tensor cores


class LowRank(NamedTuple):
    down: Tensor  # A, [rank, inputs], with the adapter's scale in it
    up: Tensor  # B, [outputs, rank]


@dataclass(frozen=True)
class Adapter:
    name: str
    updates: Mapping[str, LowRank]  # by the name of the layer


class WeightShard(NamedTuple):
    """The part of a stored linear layer that this tensor parallel rank holds."""

    name: str
    outputs: slice
    inputs: slice
    projection: Projection


class _LoraDown(NamedTuple):
    linear: Linear  # every adapter's A
    adapters: Tensor  # [outputs of that], the adapter that each belongs to


@dataclass(frozen=True)
class LoraLinear:
    """A linear layer, with the adapters that change it, if any."""

    backend: Backend
    linear: Linear
    down: _LoraDown | None = None

    @classmethod
    def load(
        cls,
        shards: Sequence[WeightShard],
        adapters: Sequence[Adapter],
        backend: Backend,
        gate: Activation | None = None,
    ) -> "LoraLinear":
        """Stacks stored layers that have the same input. Adapters are numbered from 1."""
        projection = Projection.stacked([shard.projection for shard in shards])
        downs, ups, owners = [], [], []
        for number, adapter in enumerate(adapters, 1):
            for term in _terms(adapter, shards):
                downs.append(term.down)
                ups.append(term.up)
                owners += [number] * len(term.down)
        lora_down = None
        if owners:
            padding = -len(owners) % _ALIGNMENT
            down = DenseWeight(functional.pad(torch.cat(downs), (0, 0, 0, padding)))
            up = functional.pad(torch.cat(ups, dim=1), (0, padding))
            owners += [-1] * padding
            lora_down = _LoraDown(backend.linear(Projection(down)), backend.indices(owners))
            projection = projection._replace(lora_up=up)
        if gate is None:
            return cls(backend, backend.linear(projection), lora_down)
        return cls(backend, backend.gated_linear(projection, gate), lora_down)

    def __call__(
        self,
        rows: Tensor,
        adapters: Tensor | None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`adapters` `[rows]` holds each row's adapter, or 0."""
        if self.down is None or adapters is None:
            return self.linear(rows, norm, residual)
        rows = rows if norm is None else self.backend.norm(rows, norm)
        lora_rows = self.backend.mask_columns(self.down.linear(rows), adapters, self.down.adapters)
        return self.linear(rows, residual=residual, lora_rows=lora_rows)


def _terms(adapter: Adapter, shards: Sequence[WeightShard]) -> list[LowRank]:
    """An adapter's updates to stacked shards, each with zeros for the other shards' outputs."""
    heights = [shard.projection.weight.shape[0] for shard in shards]
    terms = []
    for index, shard in enumerate(shards):
        if (update := adapter.updates.get(shard.name)) is None:
            continue
        padding = (0, 0, sum(heights[:index]), sum(heights[index + 1 :]))
        up = functional.pad(update.up[shard.outputs], padding)
        terms.append(LowRank(update.down[:, shard.inputs], up))
    return terms

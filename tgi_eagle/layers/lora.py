"""LoRA adapters, any mix of them in one step.

With them, `W x + B A x` becomes one product: `[W B]` times `x` followed by `A x`. A row keeps only
its own adapter's part of `A x`, so a backend needs to know nothing of adapters.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Backend, Linear, Norm, Projection
from tgi_eagle.layers.weights import TensorSlice

_ALIGNMENT = 8  # of a matrix's width, for a GPU's tensor cores


class LowRank(NamedTuple):
    down: Tensor  # A, [rank, inputs], with the adapter's scale in it
    up: Tensor  # B, [outputs, rank]


@dataclass(frozen=True)
class Adapter:
    name: str
    updates: Mapping[str, LowRank]  # by the name of the layer


class WeightShard(NamedTuple):
    """The part of a stored linear layer that this rank holds."""

    name: str
    part: TensorSlice  # of its outputs and of its inputs
    projection: Projection


class LoraLinear:
    """A linear layer, made of one or several stored ones with the same input."""

    def __init__(
        self,
        shards: Sequence[WeightShard],
        adapters: Sequence[Adapter],
        backend: Backend,
        prepare: Callable[[list[Projection]], Linear],
    ) -> None:
        """Adapters are numbered from 1."""
        self._backend = backend
        self._down: Linear | None = None
        projections = [shard.projection for shard in shards]
        terms = [
            (number, index, term)
            for number, adapter in enumerate(adapters, 1)
            for index, (name, (outputs, inputs), (weight, _)) in enumerate(shards)
            if (update := adapter.updates.get(name))
            for term in _terms(LowRank(update.down[:, inputs], update.up[outputs]), weight, backend)
        ]
        if terms:
            owners = [number for number, _, term in terms for _ in term.down]
            padding = -len(owners) % _ALIGNMENT
            self._owners = backend.indices(owners + [-1] * padding)
            down = torch.cat([term.down for *_, term in terms])
            self._down = backend.linear(Projection(functional.pad(down, (0, 0, 0, padding))))
            for index, (weight, bias) in enumerate(projections):
                ups = [
                    term.up if own == index else weight.new_zeros(len(weight), len(term.down))
                    for _, own, term in terms
                ]
                wider = functional.pad(torch.cat([weight, *ups], dim=1), (0, padding))
                projections[index] = Projection(wider, bias)
        self.linear = prepare(projections)

    def __call__(
        self,
        rows: Tensor,
        adapters: Tensor | None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`adapters` `[rows]` holds each row's adapter, or 0."""
        if self._down is None or adapters is None:
            return self.linear(rows, norm, residual)
        rows = rows if norm is None else self._backend.rms_norm(rows, norm)
        low = self._down(rows).masked_fill_(adapters[:, None] != self._owners, 0)
        return self.linear(torch.cat([rows, low], dim=1), None, residual)


def _terms(update: LowRank, weight: Tensor, backend: Backend) -> list[LowRank]:
    """B must be stored as W is. Where sums are finer than that, a second term keeps the rest."""
    rounded = update.up.to(weight.dtype)
    rest = (update.up - rounded).to(weight.dtype)
    ups = [rounded, rest] if backend.dtype == torch.float32 and rest.any() else [rounded]
    return [LowRank(update.down, up) for up in ups]

"""Builds a draft's layers from its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Activation, Backend, Linear, Norm, Projection
from tgi_eagle.backends.weight_types import DenseWeight, Int8Weight
from tgi_eagle.drafts.config import HEAD

_GROUP_SIZE = 768  # large, since its rounding changes only guesses


@dataclass(frozen=True)
class DraftLoader:
    tensors: Mapping[str, Tensor]
    backend: Backend
    eps: float = 1e-6
    quantize: bool = False  # to int8, on a backend that has a kernel for it

    def norm(self, name: str) -> Norm | None:
        weight = self.tensors.get(f"{name}.weight")
        return None if weight is None else Norm(weight.to(self.backend.device).float(), self.eps)

    def normed(self, rows: Tensor, norm: Norm | None) -> Tensor:
        return rows if norm is None else self.backend.norm(rows, norm)

    def linear(self, *names: str) -> Linear:
        """One layer, or several with the same input, stacked."""
        return self.backend.linear(self._projection(names))

    def gated_linear(self, gate: str, up: str, activation: Activation) -> Linear:
        return self.backend.gated_linear(self._projection((gate, up)), activation)

    def _projection(self, names: tuple[str, ...]) -> Projection:
        is_int8 = self.quantize and self.backend.has_integer_kernels
        weight_type = (
            partial(Int8Weight.quantize, group_size=_GROUP_SIZE) if is_int8 else DenseWeight
        )
        parts = [
            Projection(
                weight_type(self.tensors[f"{name}.weight"]), self.tensors.get(f"{name}.bias")
            )
            for name in names
        ]
        return Projection.stacked(parts)


class ResidualHeads:
    """Medusa's heads. Each guesses one token further ahead than the last, from the same state."""

    def __init__(self, loader: DraftLoader, heads: int, layers: int) -> None:
        self._blocks = [
            [loader.linear(f"heads.{head}.{layer}") for layer in range(layers)]
            for head in range(heads)
        ]
        names = [
            next(n for n in (f"heads.{head}.{HEAD}", f"heads.{HEAD}", HEAD) if n in loader.tensors)
            for head in range(heads)
        ]
        outputs = {name: loader.linear(name.removesuffix(".weight")) for name in set(names)}
        self._outputs = [outputs[name] for name in names]

    def __call__(self, state: Tensor, head: int) -> Tensor:
        """`[rows, width]` to logits `[rows, draft vocab]`."""
        for block in self._blocks[head]:
            state = state + functional.silu(block(state))
        return self._outputs[head](state)

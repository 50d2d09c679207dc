"""What the draft networks are made of."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Backend, Linear, Norm, Projection
from tgi_eagle.drafts.config import HEAD


@dataclass(frozen=True)
class DraftLoader:
    """Makes layers from a draft's tensors."""

    tensors: Mapping[str, Tensor]
    backend: Backend
    eps: float = 1e-6
    quantize: bool = False

    def __post_init__(self) -> None:
        if self.quantize:
            object.__setattr__(self, "backend", self.backend.for_drafts())

    def norm(self, name: str) -> Norm | None:
        weight = self.tensors.get(f"{name}.weight")
        return None if weight is None else Norm(weight.to(self.backend.device).float(), self.eps)

    def normed(self, rows: Tensor, norm: Norm | None) -> Tensor:
        return rows if norm is None else self.backend.rms_norm(rows.contiguous(), norm)

    def projection(self, name: str) -> Projection:
        return Projection(self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def linear(self, name: str) -> Linear:
        return self.backend.linear(self.projection(name))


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

"""Named tensors, read with their shapes checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_eagle.backends.base import Projection
from tgi_eagle.core.errors import SetupError


@dataclass(frozen=True)
class Weights:
    source: str  # the file or model that errors name
    readers: Mapping[str, Callable[[], Tensor]]

    @classmethod
    def from_tensors(cls, source: str, tensors: Mapping[str, Tensor]) -> "Weights":
        def reader(tensor: Tensor) -> Callable[[], Tensor]:
            return lambda: tensor

        return cls(source, {name: reader(tensor) for name, tensor in tensors.items()})

    def __contains__(self, name: str) -> bool:
        return name in self.readers

    def get(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise SetupError(f"{self.source}: the tensor {name} is missing")
        tensor = self.readers[name]()
        if tensor.shape != shape:
            raise SetupError(
                f"{self.source}: the tensor {name} has shape {list(tensor.shape)}, "
                f"but the config calls for {list(shape)}"
            )
        return tensor

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        weight = self.get(f"{name}.weight", outputs, inputs)
        return Projection(weight, self.get(f"{name}.bias", outputs) if bias else None)


def stacked(projections: list[Projection]) -> Projection:
    """One layer whose outputs are those of `projections`, one after another."""
    biases = [bias for _, bias in projections if bias is not None]
    return Projection(
        torch.cat([weight for weight, _ in projections]), torch.cat(biases) if biases else None
    )

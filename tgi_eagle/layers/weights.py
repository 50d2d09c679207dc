"""Named tensors, read with their shapes checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.backends.weight_types import DenseWeight, Weight
from tgi_eagle.core.errors import SetupError

TensorSlice = tuple[slice, ...]  # of a tensor; empty for all of it


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[TensorSlice], Tensor]


@dataclass(frozen=True)
class Weights:
    source: str  # the file or model that errors name
    stored: Mapping[str, StoredTensor]  # in the file's own types
    dtype: torch.dtype | None = None  # what `get` converts floats to
    weight_type: Callable[[Tensor], Weight] = DenseWeight  # what `linear` makes of a matrix
    head_type: Callable[[Tensor], Weight] = DenseWeight  # the same, for the head

    @classmethod
    def from_tensors(cls, source: str, tensors: Mapping[str, Tensor]) -> "Weights":
        stored = {name: StoredTensor(tuple(t.shape), t.__getitem__) for name, t in tensors.items()}
        return cls(source, stored)

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def get(self, name: str, *shape: int, part: TensorSlice = ()) -> Tensor:
        """`shape` is that of the whole tensor, of which only `part` is read."""
        if name not in self:
            raise SetupError(f"{self.source}: the tensor {name} is missing")
        if (stored := self.stored[name]).shape != shape:
            raise SetupError(
                f"{self.source}: the tensor {name} has shape {list(stored.shape)}, "
                f"but the config calls for {list(shape)}"
            )
        tensor = stored.read(part)
        return tensor.to(self.dtype) if self.dtype and tensor.is_floating_point() else tensor

    def linear(self, name: str, outputs: int, inputs: int, part: TensorSlice = ()) -> Weight:
        """The weight of the linear layer `name`."""
        return self.weight_type(self.get(f"{name}.weight", outputs, inputs, part=part))

"""Named tensors, read with their shapes checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tgi_eagle.backends.scaled_weights import ScaledWeight
from tgi_eagle.backends.weight_types import DenseWeight, Weight
from tgi_eagle.core.errors import SetupError

TensorSlice = tuple[slice, ...]  # of a tensor; empty for all of it


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[TensorSlice], Tensor]


class QuantizedMatrix(Protocol):
    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def kind(self) -> type[ScaledWeight]: ...

    @property
    def weight_bytes(self) -> float: ...

    def read(self, outputs: slice, inputs: slice) -> ScaledWeight: ...


@dataclass(frozen=True)
class Weights:
    source: str  # the file or model that errors name
    stored: Mapping[str, StoredTensor]  # in the file's own types; a quantised matrix in float32
    dtype: torch.dtype | None = None  # what `get` converts floats to
    weight_type: Callable[[Tensor], Weight] = DenseWeight  # what `linear` makes of a matrix
    head_type: Callable[[Tensor], Weight] = DenseWeight  # the same, for the head
    rounded_together: int = 1  # so many inputs share a scale, even if ranks divide them
    quantized: Mapping[str, QuantizedMatrix] = field(default_factory=dict)  # by module

    @classmethod
    def from_tensors(cls, source: str, tensors: Mapping[str, Tensor]) -> "Weights":
        stored = {name: StoredTensor(tuple(t.shape), t.__getitem__) for name, t in tensors.items()}
        return cls(source, stored)

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def get(self, name: str, *shape: int, part: TensorSlice = ()) -> Tensor:
        """`shape` is that of the whole tensor, of which only `part` is read."""
        self._check(name, shape)
        tensor = self.stored[name].read(part)
        return tensor.to(self.dtype) if self.dtype and tensor.is_floating_point() else tensor

    def linear(self, name: str, outputs: int, inputs: int, part: TensorSlice = ()) -> Weight:
        """The weight of the linear layer `name`. One that is stored quantised stays so."""
        own_outputs, own_inputs = (*part, slice(None), slice(None))[:2]
        if name in self.quantized:
            self._check(f"{name}.weight", (outputs, inputs))
            return self.quantized[name].read(own_outputs, own_inputs)
        if self.rounded_together == 1:
            return self.weight_type(self.get(f"{name}.weight", outputs, inputs, part=part))
        columns = widened(own_inputs, self.rounded_together, inputs)
        values = self.get(f"{name}.weight", outputs, inputs, part=(own_outputs, columns))
        return self.weight_type(values).shard(slice(None), within(own_inputs, columns, inputs))

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self:
            raise SetupError(f"{self.source}: the tensor {name} is missing")
        if (stored := self.stored[name]).shape != shape:
            raise SetupError(
                f"{self.source}: the tensor {name} has shape {list(stored.shape)}, "
                f"but the config calls for {list(shape)}"
            )


def widened(part: slice, unit: int, length: int) -> slice:
    """The whole units that hold a part of `length` elements. The last may be short."""
    start, stop, _ = part.indices(length)
    return slice(start - start % unit, min(stop + -stop % unit, length))


def within(part: slice, wider: slice, length: int) -> slice:
    """Where a part of `length` elements lies in a wider one."""
    start, stop, _ = part.indices(length)
    return slice(start - wider.start, stop - wider.start)

"""What a format provides, and the tensors of one module, from which it reads a matrix."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import AfterValidator, BaseModel
from torch import Tensor

from tgi_eagle.core.errors import SetupError
from tgi_eagle.layers.weights import QuantizedMatrix, StoredTensor, TensorSlice

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WORDS = (torch.int32,)
INDICES = (torch.int32, torch.int64)


def _check_group_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError(f"{size} is neither a number of inputs nor -1, for all of them")
    return size


GroupSize = Annotated[int, AfterValidator(_check_group_size)]


@dataclass(frozen=True)
class Module:
    source: str  # the file or model that errors name
    name: str
    tensors: Mapping[str, StoredTensor]  # by the last part of their names

    def __contains__(self, key: str) -> bool:
        return key in self.tensors

    def error(self, key: str, problem: str) -> SetupError:
        return SetupError(f"{self.source}: the tensor {self.name}.{key} {problem}")

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self:
            raise self.error(key, "is missing")
        return self.tensors[key].shape

    def matrix_shape(self, key: str) -> tuple[int, int]:
        shape = self.shape(key)
        if len(shape) != 2 or 0 in shape:
            raise self.error(key, f"has shape {list(shape)}, but must be a matrix")
        return shape[0], shape[1]

    def require_shape(self, key: str, *shapes: tuple[int, ...]) -> None:
        """It must have one of `shapes`."""
        if (shape := self.shape(key)) not in shapes:
            expected = " or ".join(dict.fromkeys(str(list(each)) for each in shapes))
            raise self.error(
                key, f"has shape {list(shape)}, but the config and its module call for {expected}"
            )

    def refuse_both(self, key: str, other: str) -> None:
        if key in self and other in self:
            raise self.error(key, f"is stored beside {other}")

    def dtype(self, key: str) -> torch.dtype:
        corner = (slice(1),) * len(self.shape(key))
        return self.tensors[key].read(corner).dtype

    def read(self, key: str, dtypes: Collection[torch.dtype], part: TensorSlice = ()) -> Tensor:
        if key not in self:
            raise self.error(key, "is missing")
        tensor = self.tensors[key].read(part)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(dtype_name, dtypes))
            raise self.error(key, f"is {dtype_name(tensor.dtype)}, but must be {expected}")
        return tensor

    def read_scales(self, key: str, part: TensorSlice = ()) -> Tensor:
        scales = self.read(key, FLOATS, part)
        if not scales.isfinite().all():
            raise self.error(key, "holds a scale that is not finite")
        return scales

    def read_group_ids(self, key: str, inputs: int, groups: int) -> Tensor:
        """`[inputs]`, from a tensor that names the group of each input."""
        self.require_shape(key, (inputs,))
        group_ids = self.read(key, INDICES).long()
        if not torch.equal(group_ids.unique(), torch.arange(groups)):
            raise self.error(key, f"must name each group from 0 to {groups - 1}, and no other")
        return group_ids


class Format(BaseModel, ABC):
    """A `quantization_config`. Validation refuses one whose weights we would not read rightly."""

    method: ClassVar[str]  # its `quant_method`, and its name for `--quantize`
    tensor_keys: ClassVar[frozenset[str]]  # a module that has any of these is quantised

    @abstractmethod
    def matrix(self, module: Module) -> QuantizedMatrix:
        """Checks the shapes of the module's tensors. Its codes and scales are not yet read."""

    @property
    def quantize_names(self) -> tuple[str, ...]:
        """The values of `--quantize` that name it."""
        return (self.method,)

    @property
    def has_weights(self) -> bool:
        """A checkpoint may also have been calibrated for an 8-bit KV cache alone."""
        return True

    @property
    def rounds_activations(self) -> bool:
        """Whether its scheme would. We do not."""
        return False

    @property
    def changes_basis(self) -> bool:
        """Whether its hidden states may be rotated against those of the float model."""
        return False


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

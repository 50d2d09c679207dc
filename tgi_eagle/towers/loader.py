"""Builds a tower's layers from a checkpoint's tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Activation, Backend, Norm, Projection
from tgi_eagle.backends.precision import Precision, WeightType
from tgi_eagle.backends.scaled_weights import ScaledWeight
from tgi_eagle.backends.weight_types import Weight
from tgi_eagle.layers.weights import Weights

Shape = tuple[int, int]  # outputs and inputs

_ACTIVATIONS: dict[str, Activation] = {  # by transformers' names
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_GPU_ALIGNMENT = 8  # elements. cuBLAS's fastest kernels need rows of whole 16-byte vectors.


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"hidden_act {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def head_dim(width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise ValueError(f"hidden_size {width} is no multiple of the {heads} heads")
    return width // heads


@dataclass(frozen=True)
class TowerLoader:
    weights: Weights
    backend: Backend
    precision: Precision

    def aligned(self, width: int) -> int:
        """The width to pad a product's rows to, with zeros."""
        return width + -width % _GPU_ALIGNMENT if self.backend.is_async else width

    def inner(self, name: str, outputs: int, inputs: int) -> Projection:
        """One of an encoder layer's, which all have a bias."""
        return self._inner(name, (outputs, inputs), (outputs, inputs))

    def mlp_up(self, name: str, inner: int, width: int) -> Projection:
        """It has `aligned(inner)` outputs."""
        return self._inner(name, (inner, width), (self.aligned(inner), width))

    def mlp_down(self, name: str, width: int, inner: int) -> Projection:
        """It has `aligned(inner)` inputs."""
        return self._inner(name, (width, inner), (width, self.aligned(inner)))

    def outer(self, name: str, outputs: int, inputs: int, has_bias: bool = True) -> Projection:
        """A projector's layer."""
        weight = self._weight(name, (outputs, inputs), (outputs, inputs), self.precision.projector)
        return self._outer(name, weight, has_bias)

    def patch_embedding(
        self, name: str, width: int, *kernel: int, has_bias: bool
    ) -> Callable[[Tensor], Tensor]:
        """Its convolution is a linear layer on `[patches, pixels]`."""
        matrix = self.weights.get(f"{name}.weight", width, *kernel).flatten(1)
        inputs = self.aligned(matrix.shape[1])
        weight = self.precision.projector(_padded(matrix, width, inputs))
        linear = self.backend.linear(self._outer(name, weight, has_bias))
        return lambda rows: linear(_padded(rows, len(rows), self.aligned(rows.shape[1])))

    def rms_norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        return Norm(self._vector(f"{name}.weight", width) + offset, eps)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self._vector(f"{name}.weight", width), eps, self._vector(f"{name}.bias", width))

    def _inner(self, name: str, stored: Shape, shape: Shape) -> Projection:
        weight = self._weight(name, stored, shape, self.precision.tower)
        return Projection(weight, _padded(self.weights.get(f"{name}.bias", stored[0]), shape[0]))

    def _outer(self, name: str, weight: Weight, has_bias: bool) -> Projection:
        bias = self.weights.get(f"{name}.bias", weight.shape[0]) if has_bias else None
        return Projection(weight, bias)

    def _weight(self, name: str, stored: Shape, shape: Shape, weight_type: WeightType) -> Weight:
        """Padded to `shape`. One that is stored quantised stays so."""
        if name not in self.weights.quantized:
            return weight_type(_padded(self.weights.get(f"{name}.weight", *stored), *shape))
        weight = self.weights.linear(name, *stored)
        assert isinstance(weight, ScaledWeight)
        return weight.padded(*shape)

    def _vector(self, name: str, width: int) -> Tensor:
        return self.weights.get(name, width).to(self.backend.device, torch.float32)


def _padded(tensor: Tensor, *shape: int) -> Tensor:
    """With zeros at the end of each dimension."""
    if tensor.shape == shape:
        return tensor
    padding = [
        n for dim in reversed(range(tensor.ndim)) for n in (0, shape[dim] - tensor.shape[dim])
    ]
    return functional.pad(tensor, padding)

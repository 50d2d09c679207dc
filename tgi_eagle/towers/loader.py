"""Builds a tower's layers from a checkpoint's tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_eagle.backends.base import Activation, Backend, Norm, Projection
from tgi_eagle.backends.precision import Precision
from tgi_eagle.layers.weights import Weights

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

    def inner(self, name: str, outputs: int, inputs: int) -> Projection:
        """One of an encoder layer's, which all have a bias."""
        weight = self.precision.tower(self.weights.get(f"{name}.weight", outputs, inputs))
        return Projection(weight, self.weights.get(f"{name}.bias", outputs))

    def outer(self, name: str, outputs: int, *inputs: int, has_bias: bool = True) -> Projection:
        """A projector's layer, or a patch embedding, whose convolution is a linear layer too."""
        matrix = self.weights.get(f"{name}.weight", outputs, *inputs).flatten(1)
        bias = self.weights.get(f"{name}.bias", outputs) if has_bias else None
        return Projection(self.precision.projector(matrix), bias)

    def rms_norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        return Norm(self._vector(f"{name}.weight", width) + offset, eps)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self._vector(f"{name}.weight", width), eps, self._vector(f"{name}.bias", width))

    def _vector(self, name: str, width: int) -> Tensor:
        return self.weights.get(name, width).to(self.backend.device, torch.float32)

"""What a backend provides: a handful of fused operations on float32 rows."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tgi_eagle.core.cache import KVCache
from tgi_eagle.core.step import Step

Activation = Literal["silu", "gelu_tanh"]


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor  # [width], float32
    eps: float


class Projection(NamedTuple):
    """A linear layer as checkpoints store it."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs]


class Rotation(NamedTuple):
    """Rotary angles, for pairs of channels half a head apart."""

    cos: Tensor  # [rows, head_dim / 2]
    sin: Tensor  # [rows, head_dim / 2]


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # keys in sight, the row's own included
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Linear(Protocol):
    def __call__(
        self, rows: Tensor, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + layer(norm(rows))`, from `[rows, inputs]` to `[rows, outputs]`."""


class Attention(Protocol):
    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        """Norms and rotates, stores every row's key and value, then attends.

        `qkv` is `[rows, (heads + 2 * kv_heads) * head_dim]` and may be overwritten. The result is
        `[query rows, heads * head_dim]`.
        """


class Backend(Protocol):
    name: str
    page_size: int
    threads: int
    device: torch.device
    dtype: torch.dtype  # of the rows

    def linear(self, projection: Projection) -> Linear:
        """Prepares a linear layer."""

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Linear:
        """Prepares the layer `activation(gate(x)) * up(x)`."""

    def rms_norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """`residual + norm(rows)`."""

    def attention(self, step: Step, cache: KVCache, query_rows: Tensor | None = None) -> Attention:
        """Prepares one step's attention for all layers. By default every row is a query."""

    def stepping(self) -> AbstractContextManager[None]:
        """Held for the length of a step, while the backend's own threads want the cores."""

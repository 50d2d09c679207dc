"""What a backend provides: a handful of fused operations on rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import psutil
import torch
from torch import Tensor

from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.ranking import LogitsOps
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

    @classmethod
    def stacked(cls, parts: Sequence["Projection"]) -> "Projection":
        """One layer whose outputs are those of `parts`, one after another."""
        if len(parts) == 1:
            return parts[0]
        biases = [bias for _, bias in parts if bias is not None]
        return cls(
            torch.cat([weight for weight, _ in parts]), torch.cat(biases) if biases else None
        )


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
    window: int | None = None  # sliding window: the visible keys, the row's own included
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


class BlockParts(NamedTuple):
    """A decoder layer, in the order in which it runs. Its norms share one epsilon."""

    attention_norm: Norm
    qkv: Linear
    attention: AttentionSpec
    output: Linear
    attention_output_norm: Norm | None
    mlp_norm: Norm
    gate_up: Linear
    down: Linear
    mlp_output_norm: Norm | None
    rotation: int = 0  # which of the step's it takes


class DraftParts(NamedTuple):
    """A one-layer EAGLE-3 draft. Its layer's attention norm is that of the embeddings."""

    aux_norms: Sequence[Norm]
    fc: Linear
    state_norm: Norm
    layer: BlockParts
    final_norm: Norm
    head: Linear
    norm_before_residual: bool
    norm_output: bool


# From embeddings to the last state, and to those at some boundaries side by side.
Fused = Callable[[Tensor, Attention, Sequence[Rotation], Sequence[int]], tuple[Tensor, Tensor]]
# From embeddings and states (the target's aux states, if the flag is set) to states and logits.
FusedDraft = Callable[[Tensor, Tensor, Attention, Rotation, bool], tuple[Tensor, Tensor]]
# A network's work on one step: from the step, a cache and some tensors, to some tensors.
Pass = Callable[..., tuple[Tensor, ...]]


class Backend(ABC):
    name: str
    threads: int
    page_size = 16
    device = torch.device("cpu")
    dtype = torch.float32  # of the rows
    batch_invariant = False  # whether a row's bits are the same whatever rows are beside it
    is_async = False  # whether calls return before their work is done, so reading back is slow
    logits_ops = LogitsOps()

    @abstractmethod
    def linear(self, projection: Projection) -> Linear:
        """Prepares a linear layer."""

    @abstractmethod
    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Linear:
        """Prepares the layer `activation(gate(x)) * up(x)`."""

    @abstractmethod
    def rms_norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """`residual + norm(rows)`."""

    @abstractmethod
    def attention(self, step: Step, cache: KVCache, query_rows: Tensor | None = None) -> Attention:
        """Prepares one step's paged attention, for all layers. By default all rows are queries."""

    def fuse(self, blocks: Sequence[BlockParts]) -> Fused | None:
        """A faster way to the same bits as running the layers' parts one by one, if it has one."""
        return None

    def fuse_draft(self, parts: DraftParts) -> FusedDraft | None:
        """The same for a pass of a draft."""
        return None

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        """Some rows of `[length, width]`, in the backend's type."""
        return table.index_select(0, rows).to(self.dtype)

    def for_drafts(self) -> "Backend":
        """The same, or one that rounds weights more coarsely."""
        return self

    def run(self, work: Pass, step: Step, cache: KVCache, *inputs: Tensor) -> tuple[Tensor, ...]:
        """A backend may record `work`, so it must do the same for inputs of the same shapes."""
        return work(step, cache, *inputs)

    def stepping(self) -> AbstractContextManager[None]:
        """Held for the length of a step, while the backend's own threads want the cores."""
        return nullcontext()

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def indices(self, numbers: Sequence[int]) -> Tensor:
        return self.upload(torch.from_numpy(np.array(numbers, np.int64)))

    def wait(self) -> None:  # noqa: B027
        """Returns when all that it was asked to do is done."""

    def free_memory(self) -> int:
        """The bytes that a KV cache may take."""
        available: int = psutil.virtual_memory().available
        return available // 2

    def peak_scratch(self) -> int:
        """The most bytes that were taken and given back since the last call, where that matters."""
        return 0

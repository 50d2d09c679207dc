"""What a backend provides: a handful of fused operations on rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.backends.joining import join_weights
from tgi_eagle.backends.streams import SideStream
from tgi_eagle.backends.weight_types import Weight
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.memory import available_memory
from tgi_eagle.core.ranking import LogitsOps
from tgi_eagle.core.step import Step

Activation = Literal["silu", "gelu_tanh", "gelu", "quick_gelu", "relu"]
Result = TypeVar("Result")


class Norm(NamedTuple):
    """An RMS norm or, if it has a bias, a LayerNorm."""

    weight: Tensor  # [width], float32
    eps: float
    bias: Tensor | None = None  # [width], float32


class Projection(NamedTuple):
    """A linear layer as checkpoints store it."""

    weight: Weight
    bias: Tensor | None = None  # [outputs]
    lora_up: Tensor | None = None  # [outputs, LoRA rank], the B of all adapters side by side

    @classmethod
    def stacked(cls, parts: Sequence["Projection"]) -> "Projection":
        """One layer whose outputs are those of `parts`, which have no LoRA, one after another."""
        if len(parts) == 1:
            return parts[0]
        weight = join_weights([part.weight for part in parts])
        biases = [part.bias for part in parts if part.bias is not None]
        if 0 < len(biases) < len(parts):
            raise ValueError("layers are stacked only if all have a bias, or none")
        return cls(weight, torch.cat(biases) if biases else None)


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
        self,
        rows: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        lora_rows: Tensor | None = None,
    ) -> Tensor:
        """`residual + layer(norm(rows))`, from `[rows, inputs]` to `[rows, outputs]`.

        `lora_rows` `[rows, LoRA rank]` times `lora_up` is added to the product, before any gate.
        """


class Attention(Protocol):
    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        """Norms and rotates, stores every row's key and value, then attends.

        `qkv` is `[rows, (heads + 2 * kv_heads) * head_dim]` and may be overwritten. The result is
        `[query rows, heads * head_dim]`.
        """


class EncoderAttention(Protocol):
    """A vision tower's: in both directions, with no KV cache. Its layers use it in turn."""

    def store(self, qkv: Tensor, start: int, rotation: Rotation | None = None) -> None:
        """Takes `[rows, 3 * heads * head_dim]` for the rows from `start` on.

        It may overwrite them. A backend that `is_async` takes and attends all rows at once.
        """

    def attend(self, start: int, stop: int, cu_seqlens: Sequence[int]) -> Tensor:
        """`[stop - start, heads * head_dim]`, once all rows are stored.

        A row sees its own window. `cu_seqlens` has the first row of each, and then the end.
        """


# A network's work on one step: from the step, a KV cache and some tensors, to some tensors.
Pass = Callable[..., tuple[Tensor, ...]]


class Backend(ABC):
    name: str
    threads: int
    page_size = 16
    device = torch.device("cpu")
    dtype = torch.float32  # of the rows
    batch_invariant = False  # whether a row's bits are the same whatever rows are beside it
    is_async = False  # whether calls return before their work is done, so reading back is slow
    fuses_add_norm = False  # `add_norm` is one kernel; otherwise its products take both in
    has_integer_kernels = False  # for Int16Weight and Int8Weight
    prefers_int16 = False  # whether that is faster than its floats
    logits_ops = LogitsOps()
    side_stream = SideStream()  # for the vision tower

    def __str__(self) -> str:
        return f"the {self.name} backend"

    @abstractmethod
    def linear(self, projection: Projection, activation: Activation | None = None) -> Linear:
        """Prepares a linear layer, which may end in an activation."""

    @abstractmethod
    def gated_linear(self, gate_up: Projection, activation: Activation) -> Linear:
        """Prepares the layer `activation(gate(x)) * up(x)`, from the two stacked in that order."""

    @abstractmethod
    def norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """`residual + norm(rows)`."""

    @abstractmethod
    def attention(self, step: Step, cache: KVCache, query_rows: Tensor | None = None) -> Attention:
        """Prepares one step's paged attention, for all layers. By default all rows are queries."""

    @abstractmethod
    def encoder_attention(self, rows: int, heads: int, head_dim: int) -> EncoderAttention:
        """Prepares the attention of the patches of one pass."""

    def add_norm(
        self, rows: Tensor, residual: Tensor, before: Norm | None, after: Norm
    ) -> tuple[Tensor, Tensor]:
        """`residual + before(rows)`, and `after` of that. `rows` may be overwritten."""
        total = self.add(residual, rows) if before is None else self.norm(rows, before, residual)
        return total, self.norm(total, after)

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        """Some rows of `[vocab, width]`, in the backend's type."""
        return table.index_select(0, tokens).to(self.dtype)

    def take(self, rows: Tensor, indices: Tensor) -> Tensor:
        return rows.index_select(0, indices)

    def columns(self, rows: Tensor, start: int, stop: int) -> Tensor:
        return rows[:, start:stop].contiguous()

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins `[rows, width]` tensors side by side."""
        return torch.cat(list(parts), dim=1)

    def add(self, rows: Tensor, others: Tensor) -> Tensor:
        return rows + others

    def scale(self, rows: Tensor, factor: float) -> Tensor:
        return rows * factor

    def mask_columns(self, rows: Tensor, row_ids: Tensor, column_ids: Tensor) -> Tensor:
        """Zeros each element whose row and column have different ids."""
        return rows.masked_fill(row_ids[:, None] != column_ids, 0)

    def all_reduce(self, rows: Tensor, group: ProcessGroup) -> Tensor:
        """Sums over the tensor parallel ranks, in place."""
        return group.all_reduce(rows)

    def record(self, work: Pass) -> Pass:
        """`work`, or a faster function that replays its operations from a list.

        So `work` must make the same calls each time, and may give its arguments and what comes of
        them only to this backend's operations and to `eager`.
        """
        return work

    def eager(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Lets a recorded pass compute with plain PyTorch on its own arguments, such as the step.

        The result is a tensor `[rows, ...]`, or a named tuple of them. A replay may call `function`
        before all other operations, so it must not read what those write.
        """
        return function(*arguments)

    def stepping(self) -> AbstractContextManager[None]:
        """Held for the length of a step, while the backend's own threads want the cores."""
        return nullcontext()

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def indices(self, numbers: Sequence[int]) -> Tensor:
        return self.upload(torch.from_numpy(np.array(numbers, np.int64)))

    def wait(self) -> None:  # noqa: B027
        """Returns when all that it was asked to do is done."""

    @property
    def packed_bytes(self) -> int:
        """What the matrices of all the linear layers that it has prepared take, or 0 if unknown."""
        return 0

    def free_memory(self) -> int:
        """The bytes that a KV cache may take."""
        return available_memory() // 2

    def peak_scratch(self) -> int:
        """The most bytes that were taken and given back since the last call, where that matters."""
        return 0

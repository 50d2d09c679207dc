"""The two matrices that have a row for each token: the embeddings and the head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend, Linear, Projection
from tgi_eagle.backends.scaled_weights import ScaledWeight
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.partition import channels
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.weights import Weights

EMBEDDINGS = "model.embed_tokens.weight"


@dataclass(frozen=True)
class Lookup:
    """From tokens `[rows]` to `[rows, hidden_size]`."""

    rows_of: Callable[[Tensor], Tensor]
    table_bytes: int = 0  # what it holds beside the backend's linear layers

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.rows_of(tokens)


class Head(NamedTuple):
    linear: Linear  # to this rank's share of the vocabulary
    tied_embeddings: Tensor | None = None  # the whole table, if the head is a view of it
    rounded_embeddings: Lookup | None = None  # if the head is tied, and was quantised at load


@runtime_checkable
class ReadableLinear(Protocol):
    def weights_of(self, outputs: Tensor) -> Tensor:
        """Those rows of the weight's `dequantize()`, in the backend's type."""


def head_name(spec: DecoderSpec, weights: Weights) -> str:
    """As in transformers, a stored head outranks the config's claim that it is tied."""
    return EMBEDDINGS if spec.tied_head and "lm_head.weight" not in weights else "lm_head.weight"


def load_head(loader: LayerLoader) -> Head:
    spec, backend = loader.spec, loader.backend
    weights = replace(loader.weights, weight_type=loader.weights.head_type)
    name, shape = head_name(spec, weights), (spec.vocab_size, spec.hidden_size)
    own = channels(loader.partition.vocabulary)
    read = partial(weights.linear, name.removesuffix(".weight"), *shape)
    if name == EMBEDDINGS and loader.group.rank == 0:
        if isinstance(read(part=(slice(1),)), ScaledWeight):
            whole = read()
            assert isinstance(whole, ScaledWeight)
            return _rounded_tied_head(whole, own, backend)
        if backend.is_async:
            table = weights.get(name, *shape).to(backend.device, backend.dtype)
            return Head(backend.linear(Projection(weights.head_type(table[own]))), table)
    return Head(backend.linear(Projection(read(part=(own,)))))


def load_embeddings(spec: DecoderSpec, weights: Weights, backend: Backend, head: Head) -> Lookup:
    if head.rounded_embeddings is not None:
        return head.rounded_embeddings
    if head.tied_embeddings is not None:
        return Lookup(partial(backend.embed, head.tied_embeddings))
    table = weights.get(EMBEDDINGS, spec.vocab_size, spec.hidden_size)
    table = table.to(backend.device, backend.dtype if backend.dtype.itemsize == 2 else None)
    return Lookup(partial(backend.embed, table), table.nbytes)


def _rounded_tied_head(whole: ScaledWeight, own: slice, backend: Backend) -> Head:
    """The embeddings are the rounded weights too, on every backend and for any number of ranks."""
    share = whole.shard(own, slice(None))
    linear = backend.linear(Projection(share))
    if isinstance(linear, ReadableLinear):
        table = linear if share.shape == whole.shape else backend.linear(Projection(whole))
        assert isinstance(table, ReadableLinear)
        return Head(linear, rounded_embeddings=Lookup(table.weights_of))
    held = _outputs(whole, lambda tensor: tensor.to(backend.device))
    rows_of = partial(_dequantized_rows, held, backend.dtype)
    return Head(linear, rounded_embeddings=Lookup(rows_of, held.codes.nbytes + held.scales.nbytes))


def _dequantized_rows(table: ScaledWeight, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    rows = _outputs(table, lambda tensor: tensor.index_select(0, tokens))
    return rows.dequantize().to(dtype).contiguous()


def _outputs(weight: ScaledWeight, choose: Callable[[Tensor], Tensor]) -> ScaledWeight:
    """Applies `choose` to each tensor that has a row for each output."""
    codes = choose(weight.codes.view(torch.uint8)).view(weight.codes.dtype)  # float8 has few ops
    zeros = None if weight.zeros is None else choose(weight.zeros)
    return replace(weight, codes=codes, scales=choose(weight.scales), zeros=zeros)

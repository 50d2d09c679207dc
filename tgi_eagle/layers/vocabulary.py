"""The two matrices that have a row for each token: the embeddings and the head."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from tgi_eagle.backends.base import Backend, Linear, Projection
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.partition import channels
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.weights import Weights

EMBEDDINGS = "model.embed_tokens.weight"

Lookup = Callable[[Tensor], Tensor]  # from tokens `[rows]` to `[rows, hidden_size]`


class Head(NamedTuple):
    linear: Linear  # to this rank's share of the vocabulary
    tied_embeddings: Tensor | None = None  # the whole table, if the head is a view of it


def head_name(spec: DecoderSpec, weights: Weights) -> str:
    """As in transformers, a stored head outranks the config's claim that it is tied."""
    return EMBEDDINGS if spec.tied_head and "lm_head.weight" not in weights else "lm_head.weight"


def load_head(loader: LayerLoader) -> Head:
    spec, weights, backend = loader.spec, loader.weights, loader.backend
    name, shape = head_name(spec, weights), (spec.vocab_size, spec.hidden_size)
    own = channels(loader.partition.vocabulary)
    if name == EMBEDDINGS and backend.is_async and loader.group.rank == 0:
        table = weights.get(name, *shape).to(backend.device, backend.dtype)
        return Head(backend.linear(Projection(weights.weight_type(table[own]))), table)
    weight = weights.linear(name.removesuffix(".weight"), *shape, part=(own,))
    return Head(backend.linear(Projection(weight)))


def load_embeddings(spec: DecoderSpec, weights: Weights, backend: Backend, head: Head) -> Lookup:
    if (table := head.tied_embeddings) is None:
        table = weights.get(EMBEDDINGS, spec.vocab_size, spec.hidden_size)
    table = table.to(backend.device, backend.dtype if backend.dtype.itemsize == 2 else None)
    return partial(backend.embed, table)

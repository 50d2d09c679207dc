"""What a draft borrows from its target: the embeddings, the final norm and rows of the head."""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch

from tgi_eagle.backends.base import Backend, Norm
from tgi_eagle.backends.precision import DTYPES
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.layers.vocabulary import Lookup
from tgi_eagle.loading.stored import StoredModel, open_model
from tgi_eagle.loading.target import Target


class _DecoderWithoutLayers(Decoder):
    """It can `embed` and has `capped`, but runs no pass."""

    def __init__(self, model: StoredModel, backend: Backend) -> None:
        spec = model.spec
        self.spec, self.backend = spec, backend
        norm = model.weights.get("model.norm.weight", spec.hidden_size).float() + spec.norm_offset
        self.final_norm = Norm(norm.to(backend.device), spec.norm_eps)
        dtype = backend.dtype if backend.dtype.itemsize == 2 else None
        table = model.read_embeddings().to(backend.device, dtype)
        self._lookup = Lookup(partial(backend.embed, table), table.nbytes)
        self._scale = float(torch.tensor(spec.embedding_scale or 1.0, dtype=backend.dtype))


class _CausalInputs:
    """A draft attends causally, even where its target sees a whole image at once."""

    def bidirectional_spans(self, image_positions: list[int]) -> list[range]:
        return []


@dataclass(frozen=True)
class _LightTarget(StoredModel):
    decoder: Decoder
    dtype: str | None
    input_processor: _CausalInputs

    @property
    def backend(self) -> Backend:
        return self.decoder.backend


def load_light_target(options: ModelOptions, backend: Backend, name: str) -> Target:
    """Enough of a `Target` to train a draft on stored states, and to replay it on them."""
    model = open_model(options.model_id, options.revision, DTYPES[options.dtype], options.quantize)
    model = replace(model, model_id=name)
    decoder = _DecoderWithoutLayers(model, backend)
    light = _LightTarget(
        **vars(model), decoder=decoder, dtype=options.dtype, input_processor=_CausalInputs()
    )
    return cast(Target, light)

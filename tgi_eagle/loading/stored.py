"""A target as its files describe it, before anything is loaded."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.vocabulary import EMBEDDINGS, head_name
from tgi_eagle.layers.weights import Weights
from tgi_eagle.loading.checkpoint import SETTINGS_FILES, WEIGHT_FILES, Checkpoint
from tgi_eagle.loading.quantized import Format, check_quantize, read_format, with_quantized_modules
from tgi_eagle.shims import SHIMS
from tgi_eagle.shims.base import Shim
from tgi_eagle.shims.unsupported import refuse_unsupported_architecture

_HEAD_ROWS_AT_ONCE = 4096
_HASHED_EMBEDDINGS = 1024  # rows
_OVERFLOW_FLOAT16 = ("gemma3", "gemma3_text")  # by `model_type`


@dataclass(frozen=True)
class StoredModel:
    model_id: str
    checkpoint: Checkpoint
    shim: Shim
    config: Any  # transformers'
    spec: DecoderSpec
    weights: Weights
    quantization: Format | None = field(default=None, kw_only=True)  # None: all floats

    @cached_property
    def decoder_parameters(self) -> int:
        """With the embeddings and the head, and without a tower."""
        stored = self.weights.stored.items()
        decoder = ("model.", "lm_head.")
        return sum(math.prod(tensor.shape) for name, tensor in stored if name.startswith(decoder))

    def read_embeddings(self) -> Tensor:
        """`[vocab_size, hidden_size]`, unscaled."""
        return self.weights.get(EMBEDDINGS, self.spec.vocab_size, self.spec.hidden_size)

    def read_head(self, token_ids: Tensor) -> Tensor:
        """`[tokens, hidden_size]`, for drafts that borrow rows of it. It is never held whole."""
        name = head_name(self.spec, self.weights)
        shape = self.spec.vocab_size, self.spec.hidden_size
        ascending, places = token_ids.sort()
        parts = []
        for start in range(0, shape[0], _HEAD_ROWS_AT_ONCE):
            stop = min(start + _HEAD_ROWS_AT_ONCE, shape[0])
            rows = self.weights.get(name, *shape, part=(slice(start, stop),))
            parts.append(rows[ascending[(ascending >= start) & (ascending < stop)] - start])
        return torch.cat(parts)[places.argsort()]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the first row of each tensor, which tells a model from its fine-tunes."""
        return self.hash_rows(None)

    @cached_property
    def embeddings_fingerprint(self) -> str:
        """What a quantised copy shares with its model, even if it went through float16."""
        rows = self.weights.stored[EMBEDDINGS].read((slice(_HASHED_EMBEDDINGS),))
        rounded = rows.half().bfloat16().view(torch.int16)
        return hashlib.sha256(rounded.numpy().tobytes()).hexdigest()[:32]

    def has_fingerprint(self, fingerprint: str | None) -> bool:
        """Under `--dtype float16`, release 0.1.0 stored a hash of the rounded weights."""
        return fingerprint == self.fingerprint or fingerprint == self.hash_rows(torch.float16)

    def hash_rows(self, rounded_to: torch.dtype | None) -> str:
        digest = hashlib.sha256()
        for name, stored in sorted(self.weights.stored.items()):
            if name != "lm_head.weight" and stored.shape:  # a tied head may or may not be stored
                row = stored.read((slice(1),))
                if rounded_to is not None and row.is_floating_point():
                    row = row.to(rounded_to)
                row = row.bfloat16()
                digest.update(name.encode() + row.view(torch.int16).numpy().tobytes())
        return digest.hexdigest()[:32]


def open_model(
    model_id: str,
    revision: str | None = None,
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
) -> StoredModel:
    """`dtype` is the precision that floats are rounded to; by default, the checkpoint's.

    `quantize` is only checked against the checkpoint's format.
    """
    # The settings come first, so that a model we cannot serve is refused before its download.
    settings = Checkpoint.locate(model_id, revision, SETTINGS_FILES)
    shim, config, spec = read_config(settings, dtype)
    stated = read_format(settings)
    check_quantize(quantize, stated, model_id)
    checkpoint = Checkpoint.locate(model_id, revision, SETTINGS_FILES + WEIGHT_FILES)
    weights = with_quantized_modules(checkpoint.weights(shim.renames, dtype), stated)
    weights = _with_embeddings(weights, spec)
    if not weights.quantized:  # a config may outlive its quantisation
        stated = None
    return StoredModel(model_id, checkpoint, shim, config, spec, weights, quantization=stated)


def _with_embeddings(weights: Weights, spec: DecoderSpec) -> Weights:
    """Some writers, such as AutoAWQ 0.2.7, keep a tied table under the head's name alone."""
    is_float_head = "lm_head.weight" in weights and "lm_head" not in weights.quantized
    if EMBEDDINGS in weights or not (spec.tied_head and is_float_head):
        return weights
    stored = dict(weights.stored)
    stored[EMBEDDINGS] = stored.pop("lm_head.weight")
    return replace(weights, stored=stored)


def read_config(checkpoint: Checkpoint, dtype: torch.dtype | None) -> tuple[Shim, Any, DecoderSpec]:
    """Refuses a model that cannot be served, or not in this `dtype`."""
    if checkpoint.has("adapter_config.json") and not checkpoint.has("config.json"):
        raise SetupError(f"{checkpoint.folder} holds a LoRA adapter; give it as --lora-adapters")
    path, settings = checkpoint.require("config.json"), checkpoint.read_json("config.json")
    try:
        refuse_unsupported_architecture(settings)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in SHIMS:
        raise SetupError(
            f"{path}: model_type {model_type!r} is not supported; these are: {', '.join(SHIMS)}"
        )
    if dtype == torch.float16 and model_type in _OVERFLOW_FLOAT16:
        raise SetupError(
            "--dtype float16 is not for Gemma3, whose hidden states overflow it; use bfloat16"
        )
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder)
        return SHIMS[model_type], config, SHIMS[model_type].decoder_spec(config)
    except Exception as error:  # transformers' validators have no common base class
        checkpoint.check_for_transformers("config.json")
        raise SetupError(f"{path}: {one_line(error)}") from error

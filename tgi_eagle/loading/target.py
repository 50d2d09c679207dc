"""Loads the model whose answers we serve."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoTokenizer

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.precision import DTYPES, Precision
from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.core.kv_cache import FP8_DTYPES
from tgi_eagle.core.memory import release_free_memory
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.inputs.processor import InputProcessor
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.stack import DecoderStack
from tgi_eagle.loading.adapters import load_adapter, locate_adapters
from tgi_eagle.loading.checkpoint import Checkpoint
from tgi_eagle.loading.generation_config import read_eos_token_ids, read_generation_config
from tgi_eagle.loading.precision import check_precision_options, log_precision, target_precision
from tgi_eagle.loading.stored import StoredModel, open_model
from tgi_eagle.loading.vision import check_vision_options, load_input_processor, load_vision
from tgi_eagle.shims.base import Vision


@dataclass(frozen=True)
class Target(StoredModel):
    decoder: Decoder
    input_processor: InputProcessor
    vision: Vision | None
    tokenizer: Any
    eos_token_ids: frozenset[int]
    generation_config: dict[str, Any]  # what generation_config.json holds, if there is one
    dtype: str | None  # as the user gave it
    precision: Precision
    max_image_edge: int | None
    adapters: tuple[str, ...]  # their names; the first is number 1

    @property
    def backend(self) -> Backend:
        return self.decoder.backend


def load_stack(
    options: ModelOptions,
    backend: Backend,
    group: ProcessGroup = SINGLE_PROCESS,
    model: StoredModel | None = None,
) -> tuple[StoredModel, DecoderStack, tuple[str, ...]]:
    """What every rank loads: its slice of the decoder, and the adapters, whose names come last."""
    check_precision_options(options, backend)
    if options.kv_cache_dtype not in (None, *FP8_DTYPES):
        raise SetupError(f"--kv-cache-dtype must be {' or '.join(FP8_DTYPES)}")
    if options.kv_cache_dtype and backend.batch_invariant:
        raise SetupError(f"--kv-cache-dtype is not for the {backend.name} backend")
    located = locate_adapters(options.lora_adapters)
    model = model or open_model(
        options.model_id, options.revision, DTYPES[options.dtype], options.quantize
    )
    precision = target_precision(model, options, backend)
    adapters = [load_adapter(name, checkpoint, model) for name, checkpoint in located.items()]
    weights = replace(
        model.weights,
        weight_type=precision.decoder,
        head_type=precision.head,
        rounded_together=precision.rounded_together,
    )
    loader = LayerLoader(model.spec, weights, backend, group, adapters)
    try:
        return (
            model,
            DecoderStack(loader, FP8_DTYPES.get(options.kv_cache_dtype or "")),
            tuple(located),
        )
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"{options.model_id} does not fit on the GPU; raise --num-shard"
        ) from error


def load_target(
    options: ModelOptions,
    backend: Backend,
    group: ProcessGroup = SINGLE_PROCESS,
    model: StoredModel | None = None,
) -> Target:
    """What the first rank loads. It alone has the embeddings, vision tower and tokenizer.

    `model` stands in for the one that the options name.
    """
    model, stack, adapters = load_stack(options, backend, group, model)
    checkpoint, config = model.checkpoint, model.config
    check_vision_options(model, options)
    tokenizer, precision = load_tokenizer(checkpoint), target_precision(model, options, backend)
    log_precision(model, precision, backend)

    vision = load_vision(model, options, tokenizer, backend, precision)
    input_processor = load_input_processor(model, options, tokenizer, vision)
    release_free_memory()  # what packing the weights has left, before the embeddings are read
    return Target(
        **vars(model),
        decoder=Decoder(stack, model.weights),
        input_processor=input_processor,
        vision=vision,
        tokenizer=tokenizer,
        eos_token_ids=read_eos_token_ids(checkpoint, config, tokenizer),
        generation_config=read_generation_config(checkpoint),
        dtype=options.dtype,
        precision=precision,
        max_image_edge=options.max_image_edge,
        adapters=adapters,
    )


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    # Without this file, transformers may quietly build a tokenizer that has no vocabulary.
    path = checkpoint.require("tokenizer.json")
    try:
        return AutoTokenizer.from_pretrained(checkpoint.folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        checkpoint.check_for_transformers(
            "chat_template.jinja", "tokenizer_config.json", "special_tokens_map.json"
        )
        raise SetupError(f"{path}: {one_line(error)}") from error

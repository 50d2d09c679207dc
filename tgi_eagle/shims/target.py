"""Loads the model whose answers we serve."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoTokenizer

from tgi_eagle.backends.base import Backend
from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.group import ALONE, Group
from tgi_eagle.core.options import DEFAULT_IMAGE_CACHE_MIB
from tgi_eagle.layers.decoder import Decoder, OutputHead
from tgi_eagle.shims.base import VisionParts
from tgi_eagle.shims.checkpoint import Checkpoint
from tgi_eagle.shims.image_cache import ImageCache
from tgi_eagle.shims.prompter import Prompter
from tgi_eagle.shims.stored import StoredModel, open_model

_DTYPES = {None: None, "bfloat16": torch.bfloat16, "float32": torch.float32}


@dataclass(frozen=True)
class Target(StoredModel):
    decoder: Decoder
    head: OutputHead
    prompter: Prompter
    tokenizer: Any
    eos_token_ids: frozenset[int]
    max_image_edge: int | None
    group: Group = ALONE  # the processes that each hold a slice of it

    @property
    def backend(self) -> Backend:
        return self.decoder.backend


def load_target(
    model_id: str,
    backend: Backend,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    max_image_edge: int | None = None,
    image_cache_mib: int = DEFAULT_IMAGE_CACHE_MIB,
) -> Target:
    """`dtype` is the precision that weights are rounded to; by default, the checkpoint's."""
    if dtype not in _DTYPES:
        raise SetupError(f"--dtype {dtype} is not supported; choose bfloat16 or float32")
    model = open_model(model_id, revision, _DTYPES[dtype])
    checkpoint, config, spec, weights = model.checkpoint, model.config, model.spec, model.weights
    if model.shim.vision is None and max_image_edge is not None:
        raise SetupError(f"--max-image-edge does not apply to {model_id}, which takes text only")
    tokenizer = _load_tokenizer(checkpoint)

    vision = None
    if model.shim.vision is not None:
        parts = VisionParts(checkpoint, config, tokenizer, weights, max_image_edge)
        try:
            vision = model.shim.vision(parts)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise SetupError(
                f"{checkpoint.require('config.json')}: the vision settings cannot be used: "
                f"{one_line(error)}"
            ) from error
    template, image_cache = _chat_template(checkpoint, tokenizer), ImageCache(image_cache_mib << 20)
    return Target(
        **vars(model),
        decoder=Decoder(spec, weights, backend),
        head=OutputHead(spec, weights, backend),
        prompter=Prompter(spec, tokenizer, template, vision, image_cache),
        tokenizer=tokenizer,
        eos_token_ids=_eos_token_ids(checkpoint, config, tokenizer),
        max_image_edge=max_image_edge,
    )


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    # Without this file, transformers may quietly build a tokenizer that has no vocabulary.
    path = checkpoint.require("tokenizer.json")
    try:
        return AutoTokenizer.from_pretrained(checkpoint.folder)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise SetupError(f"{path}: {one_line(error)}") from error


def _chat_template(checkpoint: Checkpoint, tokenizer: Any) -> str | None:
    """The processor's template, which in older checkpoints is not the tokenizer's."""
    if checkpoint.has("chat_template.json") and not checkpoint.has("chat_template.jinja"):
        template = checkpoint.read_json("chat_template.json").get("chat_template")
    else:
        template = tokenizer.chat_template
    return template.get("default") if isinstance(template, dict) else template


def _eos_token_ids(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> frozenset[int]:
    name = "generation_config.json"
    for ids in (
        checkpoint.read_json(name).get("eos_token_id") if checkpoint.has(name) else None,
        getattr(config, "eos_token_id", None),
        config.get_text_config().eos_token_id,
        tokenizer.eos_token_id,
    ):
        if ids is not None:
            ids = ids if isinstance(ids, list) else [ids]
            if not all(isinstance(token, int) and token >= 0 for token in ids):
                raise SetupError(
                    f"{checkpoint.folder}: eos_token_id must hold token ids, not {ids}"
                )
            return frozenset(ids)
    return frozenset()

"""Loads the model whose answers we serve."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from tgi_eagle.backends.base import Backend
from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.options import DEFAULT_IMAGE_CACHE_MIB
from tgi_eagle.layers.decoder import Decoder, OutputHead
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.weights import Weights
from tgi_eagle.shims import SHIMS
from tgi_eagle.shims.base import Shim, VisionParts
from tgi_eagle.shims.checkpoint import SETTINGS_FILES, WEIGHT_FILES, Checkpoint
from tgi_eagle.shims.image_cache import ImageCache
from tgi_eagle.shims.prompter import Prompter

_DTYPES = {None: None, "bfloat16": torch.bfloat16, "float32": torch.float32}


@dataclass(frozen=True)
class Target:
    model_id: str
    decoder: Decoder
    head: OutputHead
    prompter: Prompter
    tokenizer: Any
    eos_token_ids: frozenset[int]
    checkpoint: Checkpoint
    weights: Weights
    max_image_edge: int | None

    @property
    def spec(self) -> DecoderSpec:
        return self.decoder.spec

    @property
    def backend(self) -> Backend:
        return self.decoder.backend

    def fingerprint(self) -> str:
        """A hash of all that decides the hidden states: weights, settings and image size."""
        digest = hashlib.sha256(str(self.max_image_edge).encode())
        for pattern in SETTINGS_FILES:
            for path in sorted(self.checkpoint.folder.glob(pattern)):
                digest.update(path.read_bytes())
        for _, read in sorted(self.weights.readers.items()):
            digest.update(read().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()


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
    # The settings come first, so that a model we cannot serve is refused before its download.
    checkpoint = Checkpoint.locate(model_id, revision, SETTINGS_FILES)
    shim, config, spec = _describe(checkpoint)
    if shim.vision is None and max_image_edge is not None:
        raise SetupError(f"--max-image-edge does not apply to {model_id}, which takes text only")
    tokenizer = _load_tokenizer(checkpoint)

    checkpoint = Checkpoint.locate(model_id, revision, SETTINGS_FILES + WEIGHT_FILES)
    weights = checkpoint.weights(shim.renames, _DTYPES[dtype])
    vision = None
    if shim.vision is not None:
        parts = VisionParts(checkpoint, config, tokenizer, weights, max_image_edge)
        try:
            vision = shim.vision(parts)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise SetupError(
                f"{checkpoint.require('config.json')}: the vision settings cannot be used: "
                f"{one_line(error)}"
            ) from error
    template, image_cache = _chat_template(checkpoint, tokenizer), ImageCache(image_cache_mib << 20)
    return Target(
        model_id,
        Decoder(spec, weights, backend),
        OutputHead(spec, weights, backend),
        Prompter(spec, tokenizer, template, vision, image_cache),
        tokenizer,
        _eos_token_ids(checkpoint, config, tokenizer),
        checkpoint,
        weights,
        max_image_edge,
    )


def download_target(model_id: str, revision: str | None) -> None:
    """Fetches the files that `load_target` reads, unless it would refuse the model."""
    _describe(Checkpoint.locate(model_id, revision, SETTINGS_FILES))
    Checkpoint.locate(model_id, revision, SETTINGS_FILES + WEIGHT_FILES).weights()


def _describe(checkpoint: Checkpoint) -> tuple[Shim, Any, DecoderSpec]:
    if checkpoint.has("adapter_config.json") and not checkpoint.has("config.json"):
        raise SetupError(f"{checkpoint.folder} holds a LoRA adapter, and those are not supported")
    path, settings = checkpoint.require("config.json"), checkpoint.read_json("config.json")
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in SHIMS:
        raise SetupError(
            f"{path}: model_type {model_type!r} is not supported; these are: {', '.join(SHIMS)}"
        )
    if settings.get("quantization_config"):
        raise SetupError(f"{path}: quantization_config: quantised weights are not supported")
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder)
        return SHIMS[model_type], config, SHIMS[model_type].describe_decoder(config)
    except Exception as error:  # transformers' validators have no common base class
        raise SetupError(f"{path}: {one_line(error)}") from error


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

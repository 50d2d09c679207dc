"""Targets and drafts in the shapes of published models, with random weights. No download."""

import copy
import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.precision import DTYPES
from tgi_eagle.core.options import ModelOptions, default_aux_layer_ids
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.layers.weights import StoredTensor, TensorSlice, Weights
from tgi_eagle.loading.checkpoint import Checkpoint, renamed
from tgi_eagle.loading.stored import StoredModel, read_config
from tgi_eagle.loading.target import Target, load_target
from tgi_eagle.train.settings import DraftShape
from tgi_eagle.train.start import draft_config

SPECIAL_TOKENS = ("<unk>", "<eos>", "<start>", "<image>", "<end>")
EAGLE3 = DraftShape("eagle3")
DSPARK = DraftShape("dspark", layers=5, block_size=7, markov_rank=256)  # as published ones are
_START, _IMAGE, _END = 2, 3, 4
_PERIOD = 2**19 - 1  # of a tensor's numbers. It is prime, so no two rows are alike.


class Shape(NamedTuple):
    name: str
    config: Mapping[str, Any]  # as in config.json
    draft_vocab_size: int = 32000
    image_size: Mapping[str, int] | None = None  # the image processor's `size`


def _decoder(
    hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocab: int, context: int
) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "bos_token_id": None,
        "eos_token_id": SPECIAL_TOKENS.index("<eos>"),
    }


_QWEN = {
    "model_type": "qwen2_5_vl",
    "text_config": _decoder(3584, 18944, 28, 28, 4, 152064, 128000),
    "vision_config": {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "out_hidden_size": 3584,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
    "vision_start_token_id": _START,
    "image_token_id": _IMAGE,
    "vision_end_token_id": _END,
}
_GEMMA3 = {
    "model_type": "gemma3",
    "text_config": _decoder(2560, 10240, 34, 8, 4, 262208, 131072)
    | {"head_dim": 256, "sliding_window": 1024},
    "vision_config": {
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
    "mm_tokens_per_image": 256,
    "boi_token_index": _START,
    "image_token_index": _IMAGE,
    "eoi_token_index": _END,
}
_LLAMA = {"model_type": "llama"}
SHAPES = {
    "8b": Shape("Llama-3.1-8B", _LLAMA | _decoder(4096, 14336, 32, 32, 8, 128256, 131072)),
    "135m": Shape("SmolLM2-135M", _LLAMA | _decoder(576, 1536, 30, 9, 3, 49152, 8192), 6144),
    "qwen2.5-vl-7b": Shape(
        "Qwen2.5-VL-7B", _QWEN, image_size={"shortest_edge": 3136, "longest_edge": 12845056}
    ),
    "gemma3-4b": Shape("Gemma3-4B", _GEMMA3, image_size={"height": 896, "width": 896}),
}


def random_target(shape: Shape, backend: Backend, options: ModelOptions) -> Target:
    """It is loaded as a checkpoint is, but its tensors are made up as they are read."""
    with TemporaryDirectory() as folder:
        checkpoint = Checkpoint(Path(folder))
        _write_settings(shape, checkpoint.folder)
        shim, config, spec = read_config(checkpoint, DTYPES.get(options.dtype))
        auto: Any = transformers.AutoModelForCausalLM
        if shim.vision is not None:
            auto = transformers.AutoModelForImageTextToText
        with torch.device("meta"):
            tensors = dict(auto.from_config(config).named_parameters())  # a tied head once
        stored = {
            renamed(name, shim.renames): StoredTensor(
                tuple(tensor.shape), partial(_random_tensor, name, tuple(tensor.shape))
            )
            for name, tensor in tensors.items()
        }
        weights = Weights(shape.name, stored, DTYPES.get(options.dtype))
        model = StoredModel(shape.name, checkpoint, shim, config, spec, weights)
        return load_target(options, backend, model=model)


def random_draft(shape: Shape, target: Target, sizes: DraftShape = EAGLE3) -> Draft:
    """As `tgi-eagle train` would shape it, with the shape's draft vocabulary."""
    sizes = replace(sizes, draft_vocab_size=shape.draft_vocab_size)
    config = draft_config(target, sizes, default_aux_layer_ids(len(target.spec.layers)), 1)
    tensors = {name: _random_tensor(name, size) for name, size in config.tensor_shapes().items()}
    return Draft(config, tensors, torch.arange(config.draft_vocab_size))


def _write_settings(shape: Shape, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(dict(shape.config)))
    config.save_pretrained(folder)
    numbers = range(len(SPECIAL_TOKENS), config.get_text_config().vocab_size)
    words = [*SPECIAL_TOKENS, *map(str, numbers)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    if shape.image_size is not None:
        (folder / "preprocessor_config.json").write_text(json.dumps({"size": shape.image_size}))


def _random_tensor(name: str, shape: tuple[int, ...], part: TensorSlice = ()) -> Tensor:
    """A short run of random numbers, repeated: drawing billions would take minutes."""
    size = torch.empty(shape, device="meta")[part].shape
    if len(shape) == 1:
        return torch.full(size, 0 if name.endswith("bias") else 1, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {part}".encode()))
    count = size.numel()
    run = torch.randn(min(count, _PERIOD), generator=generator) * math.prod(shape[1:]) ** -0.5
    numbers: Tensor = run.bfloat16().repeat(-(-count // len(run)))
    return numbers[:count].view(size)

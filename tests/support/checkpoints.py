"""Tiny random checkpoints of each family, built and saved by transformers."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VISION_FAMILIES = ["gemma3", "qwen2_5_vl", "idefics3"]
FAMILIES = ["llama", *VISION_FAMILIES]
WINDOW = 8

SPECIAL_TOKENS = [
    *["<pad>", "<bos>", "<eos>", "<end_of_turn>"],
    *["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
    *["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
    *["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    *[f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
]
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_MERGES = [("Ċ", "Ċ"), ("t", "h"), ("th", "e"), ("i", "n")]  # Ċ is a newline
_VOCABULARY = [*SPECIAL_TOKENS, *_BYTES, *(a + b for a, b in _MERGES)]
TOKEN = {token: index for index, token in enumerate(_VOCABULARY)}
EOS_IDS = [TOKEN["<eos>"], TOKEN["<end_of_turn>"]]

_MARKERS = {
    "gemma3": "<start_of_image>",
    "qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "idefics3": "<image>",
}
_DECODER = {
    "vocab_size": len(TOKEN),
    "hidden_size": 48,
    "intermediate_size": 76,  # no multiple of any vector width
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": TOKEN["<pad>"],
    "bos_token_id": TOKEN["<bos>"],
    "eos_token_id": TOKEN["<eos>"],
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
}
_GEMMA3_DECODER = {
    **_DECODER,
    "head_dim": 16,
    "query_pre_attn_scalar": 20,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    },
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def _config(family, overrides):
    if family == "llama":
        return transformers.LlamaConfig(**_DECODER | {"rope_parameters": _LLAMA3_ROPE} | overrides)
    if family == "gemma3_text":
        return transformers.Gemma3TextConfig(**_GEMMA3_DECODER, final_logit_softcapping=4.0)
    if family == "gemma3":
        return transformers.Gemma3Config(
            text_config=_GEMMA3_DECODER,
            vision_config={**_TOWER, "patch_size": 4, "vision_use_head": False},
            mm_tokens_per_image=16,  # twice the window
            boi_token_index=TOKEN["<start_of_image>"],
            eoi_token_index=TOKEN["<end_of_image>"],
            image_token_index=TOKEN["<image_soft_token>"],
        )
    if family == "qwen2_5_vl":
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
        return transformers.Qwen2_5_VLConfig(
            text_config={**_DECODER, "rope_parameters": rope},
            vision_config={
                "depth": 2,
                "hidden_size": 16,
                "intermediate_size": 24,
                "num_heads": 2,
                "out_hidden_size": _DECODER["hidden_size"],
                "fullatt_block_indexes": [1],
            },
            image_token_id=TOKEN["<|image_pad|>"],
            video_token_id=TOKEN["<|video_pad|>"],
            vision_start_token_id=TOKEN["<|vision_start|>"],
            vision_end_token_id=TOKEN["<|vision_end|>"],
            **overrides,
        )
    return transformers.Idefics3Config(
        text_config={**_DECODER, "model_type": "llama"},
        vision_config={**_TOWER, "patch_size": 8},
        scale_factor=2,
        image_token_id=TOKEN["<image>"],
        pad_token_id=TOKEN["<pad>"],
    )


def _chat_template(family):
    content, tools = "{{ m.content }}", ""
    if family in _MARKERS:
        part = f"{{{{ p.text if p.type == 'text' else '{_MARKERS[family]}' }}}}"
        parts = f"{{% for p in m.content %}}{part}{{% endfor %}}"
        content = f"{{% if m.content is string %}}{content}{{% else %}}{parts}{{% endif %}}"
    else:  # as in Llama 3, and unlike in the others, there is a place for tools
        tools = "{% if tools %}{{ tools | tojson }}{% endif %}"
        content += "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    turn = f"{{{{ m.role }}}}:\n{content}<end_of_turn>"
    return f"<bos>{tools}{{% for m in messages %}}{turn}{{% endfor %}}model:"


def _tokenizer(family):
    backend = Tokenizer(models.BPE(TOKEN, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", TOKEN["<bos>"])]
    )
    backend.add_special_tokens(SPECIAL_TOKENS)
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        chat_template=_chat_template(family),
        **({"extra_special_tokens": named} if family == "gemma3" else {}),
    )


def _image_processor(family):
    if family == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    if family == "qwen2_5_vl":
        size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 24}
        return transformers.Qwen2VLImageProcessorPil(size=size)
    return transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )


def model_class(family):
    if family in VISION_FAMILIES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save_checkpoint(
    folder, family, *, published=True, sharded=False, dtype=torch.bfloat16, **overrides
):
    """`published` picks the key layout of the Hub's files over that of transformers' modules."""
    torch.manual_seed(0)
    model = model_class(family).from_config(_config(family, overrides))
    with torch.no_grad():
        # The usual start, with unit norms, zero biases and tiny matrices, would hide mistakes.
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.add_(0.2 * torch.randn_like(weight))
            elif "embed_tokens" in name:
                weight.normal_(std=0.1 if model.config.tie_word_embeddings else 1.0)
            else:
                weight.normal_(std=(2.0 if "lm_head" in name else 1.0) * weight[0].numel() ** -0.5)
        if family in VISION_FAMILIES:
            # A cache-free pass of transformers would take a placeholder in an answer for an image.
            model.lm_head.weight[model.config.image_token_id] *= 0.01
    model.generation_config.eos_token_id = EOS_IDS
    model.to(dtype).save_pretrained(
        folder, save_original_format=published, max_shard_size="50KB" if sharded else "1GB"
    )
    _tokenizer(family).save_pretrained(folder)
    if family in VISION_FAMILIES:
        _image_processor(family).save_pretrained(folder)
        sizes = {"gemma3": {"image_seq_length": 16}, "idefics3": {"image_seq_len": 4}}
        (folder / "processor_config.json").write_text(json.dumps(sizes.get(family, {})))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def picture(seed, size=(90, 60), kind="PNG"):
    blobs = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return encoded(Image.fromarray(blobs).resize(size, Image.Resampling.BILINEAR), kind)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def chat_parts(images, seed=0):
    """A user's turn with pictures of different shapes: wide, tall and tiny."""
    sizes = [(170, 60), (60, 120), (9, 9)]
    parts = [f"Look {seed}\n"]
    for index in range(images):
        parts += [picture(10 * seed + index, sizes[index]), " and"]
    return [*parts, " then tell the thing."]

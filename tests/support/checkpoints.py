"""Tiny random checkpoints of each family, built and saved by transformers."""

import copy
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VISION_FAMILIES = ["gemma3", "qwen2_5_vl", "idefics3"]
FAMILIES = ["llama", *VISION_FAMILIES]
# Variants of those, which the tests of what all families share need not repeat.
MORE_TEXT_FAMILIES = ["qwen2", "qwen3", "mistral"]
MORE_VISION_FAMILIES = ["qwen2_vl", "qwen3_vl", "smolvlm"]
ALL_VISION_FAMILIES = [*VISION_FAMILIES, *MORE_VISION_FAMILIES]
QWEN_VISION_FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
VIDEO_FAMILIES = [*QWEN_VISION_FAMILIES, "smolvlm"]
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
    **dict.fromkeys(QWEN_VISION_FAMILIES, "<|vision_start|><|image_pad|><|vision_end|>"),
    "idefics3": "<image>",
    "smolvlm": "<image>",
}
_VIDEO_MARKERS = {
    **dict.fromkeys(QWEN_VISION_FAMILIES, "<|vision_start|><|video_pad|><|vision_end|>"),
    "smolvlm": "<video>",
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
_QWEN_TOKENS = {
    "image_token_id": TOKEN["<|image_pad|>"],
    "video_token_id": TOKEN["<|video_pad|>"],
    "vision_start_token_id": TOKEN["<|vision_start|>"],
    "vision_end_token_id": TOKEN["<|vision_end|>"],
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_QWEN2_VL_DECODER = {**_DECODER, "rope_parameters": {**_ROPE, "mrope_section": [2, 2, 2]}}
_QWEN3_VL_DECODER = {
    **_DECODER,
    "head_dim": 16,
    "rope_parameters": {**_ROPE, "mrope_section": [4, 2, 2], "mrope_interleaved": True},
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": _DECODER["hidden_size"],
}
_QWEN3_PIXELS = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN2_VIDEO = {
    "video_processor_type": "Qwen2VLVideoProcessor",
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 6},  # of a frame
}
_VIDEO_PROCESSORS = {
    "qwen2_vl": _QWEN2_VIDEO,
    "qwen2_5_vl": _QWEN2_VIDEO,
    "qwen3_vl": {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": 64 * 64, "longest_edge": 32 * 32 * 40},  # of all frames
        **_QWEN3_PIXELS,
    },
    "smolvlm": {
        "video_processor_type": "SmolVLMVideoProcessor",
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 32},
        "video_sampling": {"fps": 1, "max_frames": 8, "video_size": {"longest_edge": 32}},
    },
}


def _config(family, overrides):
    if family == "llama":
        return transformers.LlamaConfig(**_DECODER | {"rope_parameters": _LLAMA3_ROPE} | overrides)
    if family == "qwen2":
        return transformers.Qwen2Config(**_DECODER | {"rope_parameters": dict(_ROPE)} | overrides)
    if family == "qwen3":
        own = {"rope_parameters": dict(_ROPE), "head_dim": 16}
        return transformers.Qwen3Config(**_DECODER | own | overrides)
    if family == "mistral":
        own = {"rope_parameters": dict(_ROPE), "sliding_window": WINDOW}
        return transformers.MistralConfig(**_DECODER | own | overrides)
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
    if family == "qwen2_vl":
        tower = {"depth": 2, "embed_dim": 16, "num_heads": 2, "hidden_size": 48, "mlp_ratio": 2}
        return _qwen_config(transformers.Qwen2VLConfig, _QWEN2_VL_DECODER, tower, overrides)
    if family == "qwen2_5_vl":
        tower = {**_QWEN_TOWER, "fullatt_block_indexes": [1]}
        return _qwen_config(transformers.Qwen2_5_VLConfig, _QWEN2_VL_DECODER, tower, overrides)
    if family == "qwen3_vl":
        own = {"depth": 3, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25}
        tower = _QWEN_TOWER | own
        return _qwen_config(transformers.Qwen3VLConfig, _QWEN3_VL_DECODER, tower, overrides)
    kind = transformers.SmolVLMConfig if family == "smolvlm" else transformers.Idefics3Config
    return kind(
        text_config={**_DECODER, "model_type": "llama"},
        vision_config={**_TOWER, "patch_size": 8},
        scale_factor=2,
        image_token_id=TOKEN["<image>"],
        pad_token_id=TOKEN["<pad>"],
    )


def _qwen_config(kind, decoder, tower, overrides):
    """A `text_config` or `vision_config` among the overrides changes only the keys that it has."""
    parts = {
        "text_config": copy.deepcopy(decoder) | overrides.get("text_config", {}),
        "vision_config": tower | overrides.get("vision_config", {}),
    }
    return kind(**_QWEN_TOKENS | overrides | parts)


def _chat_template(family):
    content, tools = "{{ m.content }}", ""
    if family in _MARKERS:
        marker = f"'{_MARKERS[family]}'"
        if family in _VIDEO_MARKERS:
            marker = f"'{_VIDEO_MARKERS[family]}' if p.type == 'video' else {marker}"
        part = f"{{{{ p.text if p.type == 'text' else {marker} }}}}"
        parts = f"{{% for p in m.content %}}{part}{{% endfor %}}"
        content = f"{{% if m.content is string %}}{content}{{% else %}}{parts}{{% endif %}}"
    else:  # as in Llama 3, and unlike in the others, there is a place for tools
        tools = "{% if tools %}{{ tools | tojson }}{% endif %}"
        content += "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    turn = f"{{{{ m.role }}}}:\n{content}<end_of_turn>"
    opening = "model:"
    if family == "qwen3":  # it thinks, unless the prompt has an empty thought
        opening += "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    return f"<bos>{tools}{{% for m in messages %}}{turn}{{% endfor %}}{opening}"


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
    if family == "qwen3_vl":
        size = {"shortest_edge": 64 * 64, "longest_edge": 32 * 32 * 24}
        return transformers.Qwen2VLImageProcessorPil(size=size, **_QWEN3_PIXELS)
    if family in QWEN_VISION_FAMILIES:
        size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 24}
        return transformers.Qwen2VLImageProcessorPil(size=size)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    if family == "smolvlm":
        return transformers.SmolVLMImageProcessorPil(**sizes)
    return transformers.Idefics3ImageProcessorPil(**sizes)


def model_class(family):
    if family in ALL_VISION_FAMILIES:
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
        if family in ALL_VISION_FAMILIES:
            # A cache-free pass of transformers would take a placeholder in an answer for an image.
            model.lm_head.weight[model.config.image_token_id] *= 0.01
        if family in ("qwen2_vl", "qwen3_vl"):
            model.lm_head.weight[model.config.video_token_id] *= 0.01
    model.generation_config.eos_token_id = EOS_IDS
    model.to(dtype).save_pretrained(
        folder, save_original_format=published, max_shard_size="50KB" if sharded else "1GB"
    )
    _tokenizer(family).save_pretrained(folder)
    if family in ALL_VISION_FAMILIES:
        _image_processor(family).save_pretrained(folder)
        sizes = {"gemma3": {"image_seq_length": 16}, "idefics3": {"image_seq_len": 4}}
        sizes["smolvlm"] = sizes["idefics3"]
        (folder / "processor_config.json").write_text(json.dumps(sizes.get(family, {})))
    if family in VIDEO_FAMILIES:
        settings = json.dumps(_VIDEO_PROCESSORS[family])
        (folder / "video_preprocessor_config.json").write_text(settings)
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

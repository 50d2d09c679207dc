"""DFlash and DSpark recomputed without a cache, by transformers' own Qwen3 layers.

Such a layer norms all its rows, so a hook gives its attention the context's rows as they are.
"""

import torch
from torch.nn import functional
from transformers import Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3


def _layer_config(config):
    rope = {"rope_type": "default", "rope_theta": config.rope_theta, **(config.rope_scaling or {})}
    sizes = {"hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"}
    return Qwen3Config(
        **config.model_dump(include=sizes | {"head_dim", "rms_norm_eps"}),
        attention_bias="qkv" in config.biases,
        rope_parameters=rope,
        attn_implementation="eager",
    )


def _mask(config, layer, root):
    """Over the context and then the block, whose anchor is at `root`."""
    keys = torch.arange(root + config.block_size)
    queries = keys[:, None]
    visible = torch.ones(len(keys), len(keys), dtype=torch.bool)
    is_sliding = config.windows[layer] is not None
    if config.causal_layers == "all" or (config.causal_layers == "sliding" and is_sliding):
        visible &= keys <= queries
    if window := config.windows[layer] or config.lookback:
        visible &= (
            keys > (queries.clamp(max=root) if config.window_from_anchor else queries) - window
        )
    return torch.where(visible, 0.0, -torch.inf)


@torch.no_grad()
def block_logits(draft, oracle, target_pass, tokens, root, depth):
    """The logits after `tokens[root]` and after each of the `depth` tokens that follow it."""
    config, layer_config = draft.config, _layer_config(draft.config)
    weights = {name: tensor.float() for name, tensor in draft.tensors.items()}

    def normed(rows, name):
        return functional.rms_norm(rows, rows.shape[-1:], weights[name], config.rms_norm_eps)

    taps = torch.cat([target_pass.residuals[b][:root] for b in config.aux_boundaries], dim=1)
    context = normed(taps @ weights["fc.weight"].T, "hidden_norm.weight")
    table = weights.get("embed_tokens.weight", oracle.model.get_input_embeddings().weight)
    block = table[[tokens[root]] + [config.mask_token_id] * (config.block_size - 1)]
    block = block * config.embedding_scale
    positions = torch.arange(root + config.block_size)[None]
    angles = qwen3.Qwen3RotaryEmbedding(layer_config)(block, positions)
    for index in range(len(config.windows)):
        layer = qwen3.Qwen3DecoderLayer(layer_config, 0)
        layer.load_state_dict({n: weights[f"layers.{index}.{n}"] for n in layer.state_dict()})
        layer.input_layernorm.register_forward_hook(
            lambda _, __, rows: torch.cat([context[None], rows[:, root:]], dim=1)
        )
        rows = torch.cat([context, block])[None]
        mask = _mask(config, index, root)[None, None]
        block = layer(rows, attention_mask=mask, position_embeddings=angles)[0, root:]

    head = weights.get("lm_head.weight", oracle.model.lm_head.weight[draft.token_ids])
    guessing = block if config.sample_from_anchor else block[1:]
    logits = normed(guessing[: depth + 1], "norm.weight") @ head.T * config.logit_scale
    if cap := config.logit_softcap:
        logits = cap * torch.tanh(logits / cap)
    if "markov_head.markov_w1.weight" in weights:
        previous = weights["markov_head.markov_w1.weight"][tokens[root : root + depth + 1]]
        logits += previous @ weights["markov_head.markov_w2.weight"].T
    return logits

"""EAGLE-3 recomputed without a cache, from transformers' own Llama parts and aux states."""

import torch
from torch.nn import functional
from transformers import LlamaConfig, Qwen2_5_VLTextConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding


@torch.no_grad()
def draft_logits(draft, oracle, target_pass, tokens, root, depth):
    """The logits after `tokens[root]` and after each of the `depth` tokens that follow it."""
    config = draft.config
    weights = {name.removeprefix("layers.0."): t.float() for name, t in draft.tensors.items()}

    def norm(rows, name):
        weight = weights[f"{name}.weight"]
        return functional.rms_norm(rows, weight.shape, weight, config.rms_norm_eps)

    def linear(rows, name):
        return rows @ weights[f"{name}.weight"].T

    def heads(rows, name):
        return linear(rows, name).unflatten(1, (-1, config.head_dim)).transpose(0, 1)[None]

    states = [target_pass.boundaries[boundary][:root] for boundary in config.aux_boundaries]
    if config.fc_norm:
        states = [norm(state, f"fc_norm.{tap}") for tap, state in enumerate(states)]
    hidden = linear(torch.cat(states, dim=1), "fc")
    embeddings = target_pass.boundaries[0]
    if config.image_rows == "placeholder":
        embeddings = oracle.model.get_input_embeddings()(torch.tensor(tokens))
    head = weights.get("lm_head.weight", oracle.model.lm_head.weight[draft.token_ids])

    logits = []
    for rows in range(root, root + depth + 1):
        both = [norm(embeddings[1 : rows + 1], "input_layernorm"), norm(hidden, "hidden_norm")]
        q, k, v = (heads(torch.cat(both, dim=1), f"self_attn.{name}_proj") for name in "qkv")
        q, k = llama.apply_rotary_pos_emb(q, k, *_angles(config, target_pass.positions[:, :rows]))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        out = hidden[-1] + linear(attended[0, :, -1].flatten(), "self_attn.o_proj")
        inner = norm(out, "post_attention_layernorm")
        gated = functional.silu(linear(inner, "mlp.gate_proj")) * linear(inner, "mlp.up_proj")
        out = out + linear(gated, "mlp.down_proj")
        logits.append(head @ norm(out, "norm"))
        hidden = torch.cat([hidden, (norm(out, "norm") if config.norm_output else out)[None]])
    return torch.stack(logits)


def _angles(config, positions):
    shape = {"hidden_size": config.head_dim, "num_attention_heads": 1}
    rope = {"rope_type": "default", "rope_theta": config.rope_theta}
    if config.mrope_section is None:
        rotary = llama.LlamaRotaryEmbedding(LlamaConfig(**shape, rope_parameters=rope))
        return rotary(torch.zeros(1), torch.arange(positions.shape[1])[None])
    rope["mrope_section"] = list(config.mrope_section)
    rotary = Qwen2_5_VLRotaryEmbedding(Qwen2_5_VLTextConfig(**shape, rope_parameters=rope))
    cos, sin = rotary(torch.zeros(1), positions[:, None])
    if cos.ndim == 3:
        return cos, sin
    # Older releases leave it to their attention to pick each frequency's axis.
    axes = torch.arange(3).repeat_interleave(torch.tensor(config.mrope_section)).repeat(2)
    return [part.gather(0, axes.expand_as(part[:1]))[0] for part in (cos, sin)]

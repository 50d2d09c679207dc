"""EAGLE recomputed without a cache, from transformers' own Llama parts and aux states."""

import torch
from torch.nn import functional
from transformers import LlamaConfig, Qwen2_5_VLTextConfig, Qwen3VLTextConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding


class _Draft:
    def __init__(self, draft):
        self.config = draft.config
        self.weights = {name: tensor.float() for name, tensor in draft.tensors.items()}

    def norm(self, rows, name):
        weight = self.weights.get(f"{name}.weight")
        if weight is None:
            return rows
        return functional.rms_norm(rows, weight.shape, weight, self.config.rms_norm_eps)

    def linear(self, rows, name):
        return rows @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def fused(self, target_pass):
        if self.config.kind == "eagle1":
            return target_pass.final
        return self.fuse([target_pass.residuals[b] for b in self.config.aux_boundaries])

    def fuse(self, taps):
        states = [self.norm(state, f"fc_norm.{tap}") for tap, state in enumerate(taps)]
        return self.linear(self.norm(torch.cat(states, dim=1), "input_norm"), "fc")

    def layers(self, embeddings, hidden, angles):
        config = self.config
        if config.kind == "eagle1":
            hidden = self.linear(torch.cat([embeddings, hidden], dim=1), "fc")
        for index, window in enumerate(config.windows):
            name = f"layers.{index}"
            inputs = self.norm(hidden, f"{name}.input_layernorm")
            if index == 0 and config.kind != "eagle1":
                state = self.norm(
                    inputs if config.extra_input_norm else hidden, f"{name}.hidden_norm"
                )
                inputs = torch.cat([self.norm(embeddings, f"{name}.input_layernorm"), state], dim=1)
                hidden = state if config.norm_before_residual else hidden
            hidden = hidden + self._attention(
                inputs, f"{name}.self_attn", angles, window or config.lookback
            )
            inner = self.norm(hidden, f"{name}.post_attention_layernorm")
            gate, up = (self.linear(inner, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
            hidden = hidden + self.linear(functional.silu(gate) * up, f"{name}.mlp.down_proj")
        return hidden

    def _attention(self, inputs, name, angles, window):
        def heads(part):
            rows = self.linear(inputs, f"{name}.{part}_proj").unflatten(
                1, (-1, self.config.head_dim)
            )
            return self.norm(rows, f"{name}.{part}_norm").transpose(0, 1)[None]

        q, k = llama.apply_rotary_pos_emb(heads("q"), heads("k"), *angles)
        mask = torch.ones(len(inputs), len(inputs)).tril().triu(1 - (window or len(inputs))).bool()
        attended = functional.scaled_dot_product_attention(q, k, heads("v"), mask, enable_gqa=True)
        return self.linear(attended[0].transpose(0, 1).flatten(1), f"{name}.o_proj")


def _embeddings(draft, oracle, target_pass, tokens):
    table = oracle.model.get_input_embeddings()
    embeddings = table(tokens) if draft.config.scaled_embeddings else table.weight[tokens]
    if "embed_tokens.weight" in draft.tensors:
        embeddings = draft.tensors["embed_tokens.weight"].float()[tokens]
    is_image = tokens == getattr(oracle.model.config, "image_token_id", -1)
    is_image |= tokens == getattr(oracle.model.config, "video_token_id", -1)
    if draft.config.image_rows == "vision" and is_image.any():
        embeddings[is_image] = target_pass.residuals[0][is_image]
    return embeddings, is_image


@torch.no_grad()
def draft_logits(draft, oracle, target_pass, tokens, root, depth):
    """The logits after `tokens[root]` and after each of the `depth` tokens that follow it."""
    config, network = draft.config, _Draft(draft)
    embeddings, is_image = _embeddings(draft, oracle, target_pass, torch.tensor(tokens))
    hidden = network.fused(target_pass)
    if config.image_rows == "blank":
        hidden = hidden * ~is_image[:, None]
    hidden = hidden[:root]
    head = network.weights.get("lm_head.weight", oracle.model.lm_head.weight[draft.token_ids])
    positions = target_pass.positions[:, config.mrope_shifted :]

    if config.kind == "peagle":  # masks follow the root, in the same pass
        mask = network.weights["mask_hidden"][0].chunk(len(config.aux_boundaries), dim=1)
        hidden = torch.cat([hidden, network.fuse(mask).expand(depth, -1)])
        masks, _ = _embeddings(draft, oracle, target_pass, torch.tensor([config.mask_token_id]))
        embeddings = torch.cat([embeddings[1 : root + 1], masks.expand(depth, -1)])
        out = network.layers(embeddings, hidden, _angles(config, positions[:, : root + depth]))
        return network.norm(out[root - 1 :], "norm") @ head.T * config.logit_scale

    logits = []
    passes = config.passes_before_heads if config.parallel_heads else depth + 1
    for rows in range(root, root + passes):
        angles = _angles(config, positions[:, :rows])
        out = network.layers(embeddings[1 : rows + 1], hidden, angles)[-1]
        normed = network.norm(out, "norm")
        logits.append(head @ normed)
        hidden = torch.cat([hidden, (normed if config.norm_output else out)[None]])
    for index in range(depth + 1 - passes):
        state = normed
        for layer in range(config.parallel_head_layers):
            state = state + functional.silu(network.linear(state, f"heads.{index}.{layer}"))
        logits.append(network.weights.get("heads.lm_head.weight", head) @ state)
    return torch.stack(logits) * config.logit_scale


def _angles(config, positions):
    shape = {"hidden_size": config.head_dim, "num_attention_heads": 1}
    rope = {"rope_type": "default", "rope_theta": config.rope_theta, **(config.rope_scaling or {})}
    if config.mrope_section is None:
        rotary = llama.LlamaRotaryEmbedding(LlamaConfig(**shape, rope_parameters=rope))
        return rotary(torch.zeros(1), torch.arange(positions.shape[1])[None])
    rope["mrope_section"] = list(config.mrope_section)
    if config.mrope_interleaved:
        text = Qwen3VLTextConfig(**shape, head_dim=config.head_dim, rope_parameters=rope)
        return Qwen3VLTextRotaryEmbedding(text)(torch.zeros(1), positions[:, None])
    rotary = Qwen2_5_VLRotaryEmbedding(Qwen2_5_VLTextConfig(**shape, rope_parameters=rope))
    cos, sin = rotary(torch.zeros(1), positions[:, None])
    if cos.ndim == 3:
        return cos, sin
    # Older releases leave it to their attention to pick each frequency's axis.
    axes = torch.arange(3).repeat_interleave(torch.tensor(config.mrope_section)).repeat(2)
    return [part.gather(0, axes.expand_as(part[:1]))[0] for part in (cos, sin)]

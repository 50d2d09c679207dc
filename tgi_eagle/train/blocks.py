"""Training of DFlash and DSpark: a block below each of the answers' tokens, all in one pass.

A block's anchor is the token of some row i. It sees the context up to position i, and itself.
"""

import torch
from torch import Tensor

from tgi_eagle.backends.reference import split_heads
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.dflash.network import DFlashNetwork
from tgi_eagle.train.answers import Answers


def run_blocks(answers: Answers, network: DFlashNetwork) -> Tensor:
    """The normed states `[guesses, queries, hidden_size]` of each query's block."""
    config, device, own = network.config, answers.device, answers.split.own
    size, rotary = config.block_size, config.rotary()

    rotation = rotary(torch.cat(answers.by_sample(own)).to(device).expand(3, -1))
    entries = network.context_entries(answers.take(own, lambda sample: sample.aux).float())
    contexts = [
        answers.split.gather(torch.stack(split_heads(each, spec, rotation)[1:], dim=1))
        for each, spec in zip(entries, network.context_specs, strict=True)
    ]

    anchors = [origins.to(device) + 1 for origins in answers.by_sample(answers.rows)]
    positions = torch.cat(anchors)[:, None] + torch.arange(size, device=device)
    rotation = rotary(positions.flatten().expand(3, -1))
    counts = [len(each) for each in anchors]

    def attend(layer: int, qkv: Tensor) -> Tensor:
        spec = network.attention_specs[layer]
        queries, *entry = split_heads(qkv, spec, rotation)
        by_sample = zip(
            (queries * spec.scale).unflatten(0, positions.shape).split(counts),
            torch.stack(entry, dim=1).unflatten(0, positions.shape).split(counts),
            contexts[layer].split(answers.row_counts),
            anchors,
            strict=True,
        )
        return torch.cat([_attend_sample(*parts, config, layer) for parts in by_sample])

    tokens = torch.full_like(positions, config.mask_token_id)
    tokens[:, 0] = answers.tokens(0)
    normed: Tensor = network(tokens.flatten(), attend).unflatten(0, positions.shape)
    return normed[:, config.first_guess :].transpose(0, 1)


def _attend_sample(
    queries: Tensor,  # [blocks, block_size, heads, head_dim]
    own: Tensor,  # [blocks, block_size, 2, kv_heads, head_dim]
    context: Tensor,  # [rows, 2, kv_heads, head_dim]
    anchors: Tensor,  # [blocks], their positions
    config: DFlashConfig,
    layer: int,
) -> Tensor:
    blocks, size, heads, head_dim = queries.shape
    offsets = torch.arange(size, device=queries.device)
    behind = anchors[:, None, None] - torch.arange(len(context), device=queries.device)
    masked = behind <= 0  # [blocks, 1 or block_size, rows]
    if window := config.windows[layer] or config.lookback:
        counted = behind if config.window_from_anchor else behind + offsets[:, None]
        masked = masked | (counted >= window)
    own_masked = (offsets > offsets[:, None]) & config.is_causal(layer)

    keys, values = context.permute(1, 2, 0, 3)  # each [kv_heads, rows, head_dim]
    own_keys, own_values = own.permute(2, 3, 0, 1, 4)  # each [kv_heads, blocks, size, head_dim]
    group = heads // len(keys)
    # [kv_heads, blocks, group * block_size, head_dim]
    grouped = queries.unflatten(2, (len(keys), group)).permute(2, 0, 3, 1, 4).flatten(2, 3)
    shape = (blocks, group, size)
    scores = (grouped.flatten(1, 2) @ keys.mT).unflatten(1, shape)
    own_scores = (grouped @ own_keys.mT).unflatten(2, shape[1:])
    # Added, since a mask that is filled in costs a pass backwards too.
    scores = scores + torch.where(masked, -torch.inf, 0.0)[:, None]
    own_scores = own_scores + torch.where(own_masked, -torch.inf, 0.0)
    weights = torch.cat([scores, own_scores], dim=-1).softmax(-1)
    weights, own_weights = weights.split([len(context), size], dim=-1)
    attended: Tensor = (weights.flatten(1, 3) @ values).unflatten(1, shape)
    attended = attended + (own_weights.flatten(2, 3) @ own_values).unflatten(2, shape[1:])
    return attended.permute(1, 3, 0, 2, 4).reshape(blocks * size, heads * head_dim)

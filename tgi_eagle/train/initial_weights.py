"""The weights of a draft that starts from nothing."""

import torch
from torch import Tensor

from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import KINDS
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.dspark import CONFIDENCE, MARKOV_OUTPUT, MARKOV_TABLE
from tgi_eagle.drafts.kinds.peagle import MASK_STATE
from tgi_eagle.layers.rotary import plain_frequencies
from tgi_eagle.loading.target import Target
from tgi_eagle.train.settings import TrainSettings

# For block drafters. The MLP must outweigh a row's input, which a tied head reads as a repeat.
_MLP_GAIN = 5.0
_HEAD_GAIN = 0.4  # of the target's final norm, so that the first guesses are not sure of themselves

# A DFlash block learns of the target's newest state only by attending to it.
_DISTANCES = (1, 2, 3)  # at which the heads look first, in turn
_SHARP_PAIRS = 6  # the channels of the highest rotary frequencies, which tell neighbours apart
_BIAS_SIZE = 3.0
_QUERY_KEY_GAIN = 1.3


def blank_draft(
    config: DraftConfig, token_ids: Tensor, target: Target, settings: TrainSettings
) -> Draft:
    """Its head is the target's own rows for `token_ids`, which need not be stored."""
    generator = torch.Generator().manual_seed(settings.seed)
    is_block = KINDS[config.kind].has_anchors

    def initial(name: str, shape: tuple[int, ...]) -> Tensor:
        # Medusa's heads each begin by repeating the guess before, and DSpark's by adding nothing.
        if name.startswith(("heads.", CONFIDENCE, MARKOV_OUTPUT)) or name.endswith(".bias"):
            return torch.zeros(shape)
        if name in (MARKOV_TABLE, MASK_STATE):
            return torch.randn(shape, generator=generator)
        if name == "norm.weight":
            return target.decoder.final_norm.weight.cpu() * (_HEAD_GAIN if is_block else 1)
        if name.endswith("post_attention_layernorm.weight") and is_block:
            return torch.full(shape, _MLP_GAIN)
        if len(shape) == 1:
            return torch.ones(shape)
        return torch.randn(shape, generator=generator).mul_(0.5 * shape[1] ** -0.5)

    tensors = {name: initial(name, shape) for name, shape in config.tensor_shapes().items()}
    if isinstance(config, DFlashConfig) and "qkv" in config.biases:
        _look_just_behind(tensors, config)
    return Draft(config, tensors, token_ids)


def _look_just_behind(tensors: dict[str, Tensor], config: DFlashConfig) -> None:
    """After RoPE, a query's bias is in line with that of the key at its head's distance."""
    frequencies = plain_frequencies(config.rope_theta, config.head_dim)
    sizes = _BIAS_SIZE * (torch.arange(len(frequencies)) < _SHARP_PAIRS)

    def bias(distance: int) -> Tensor:
        angles = -distance * frequencies
        return torch.cat([sizes * angles.cos(), sizes * angles.sin()])

    distances = [_DISTANCES[head % len(_DISTANCES)] for head in range(config.num_attention_heads)]
    for layer in range(len(config.windows)):
        attention = f"layers.{layer}.self_attn"
        tensors[f"{attention}.q_proj.bias"] = torch.cat([bias(each) for each in distances])
        tensors[f"{attention}.k_proj.bias"] = bias(0).repeat(config.num_key_value_heads)
        for norm in ("q_norm", "k_norm"):
            tensors[f"{attention}.{norm}.weight"] *= _QUERY_KEY_GAIN

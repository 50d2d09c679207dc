"""The draft that a run starts from."""

from dataclasses import replace

import torch
from torch import Tensor

from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.checkpoint import validated
from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.loading.target import Target
from tgi_eagle.train.settings import DraftShape, TrainSettings

_ROPE_THETA = 100_000.0


def check_shape(shape: DraftShape) -> None:
    if shape.drafter == "medusa":
        usual = DraftShape("medusa", shape.draft_vocab_size, shape.layers)
    else:
        usual = replace(shape, eagle31_norms=shape.eagle31_norms or shape.drafter == "eagle1")
    if odd := [name for name, value in vars(shape).items() if value != getattr(usual, name)]:
        raise SetupError(
            f"--{odd[0].replace('_', '-')} does not apply to --drafter {shape.drafter}"
        )


def warm_start(draft: Draft) -> Draft:
    """It will learn on whole samples, so a lookback that was only assumed no longer holds."""
    if not any(text.startswith("lookback ") for text in draft.assumptions):
        return draft
    return replace(draft, config=draft.config.model_copy(update={"lookback": None}))


def draft_config(
    target: Target, shape: DraftShape, aux_layer_ids: tuple[int, ...], unroll_steps: int
) -> DraftConfig:
    """Its layers have the shape of the target's own."""
    spec, is_eagle3 = target.spec, shape.drafter == "eagle3"
    fields = {
        "kind": shape.drafter,
        "target_model_id": target.model_id,
        "target_fingerprint": target.fingerprint,
        "target_layers": len(spec.layers),
        "target_hidden_size": spec.hidden_size,
        "vocab_size": spec.vocab_size,
        "draft_vocab_size": min(shape.draft_vocab_size, spec.vocab_size),
    }
    if shape.drafter == "medusa":
        return validated(fields | {"heads": unroll_steps, "head_layers": shape.layers}, "the draft")
    fields |= {
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "rms_norm_eps": spec.norm_eps,
        "windows": [None] * shape.layers,
        "lookback": shape.lookback,
        "aux_boundaries": aux_layer_ids if is_eagle3 else (len(spec.layers),),
        "image_rows": shape.image_rows,
        "rope_theta": _ROPE_THETA,
        "mrope_section": spec.layers[0].rotary.sections if shape.mrope else None,
        "mrope_interleaved": shape.mrope and spec.layers[0].rotary.interleaved,
        "fc_norm": is_eagle3 and shape.eagle31_norms,
        "norm_output": is_eagle3 and shape.eagle31_norms,
        "first_norm": is_eagle3,
        "final_norm": is_eagle3,
        "parallel_heads": shape.parallel_heads,
        "passes_before_heads": min(2, unroll_steps),
    }
    return validated(fields, "the draft")


def blank_draft(
    config: DraftConfig, token_ids: Tensor, target: Target, settings: TrainSettings
) -> Draft:
    """Its head is the target's own rows for `token_ids`, which need not be stored."""
    generator = torch.Generator().manual_seed(settings.seed)

    def initial(name: str, shape: tuple[int, ...]) -> Tensor:
        if name.startswith("heads."):  # each begins by repeating the guess before it
            return torch.zeros(shape)
        if name == "norm.weight":  # the scale that the head expects
            return target.decoder.final_norm.weight.cpu().clone()
        if len(shape) == 1:
            return torch.ones(shape)
        return torch.randn(shape, generator=generator).mul_(0.5 * shape[1] ** -0.5)

    shapes = config.tensor_shapes()
    return Draft(config, {name: initial(name, shape) for name, shape in shapes.items()}, token_ids)

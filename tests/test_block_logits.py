"""The logits of DFlash, DSpark and P-EAGLE: the server's, the trainer's and transformers'."""

from dataclasses import replace

import pytest
import torch

from tests.support.draft_case import CLOSE, Case
from tgi_eagle.core.step import StepBuilder

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
DFLASH = {"drafter": "dflash", "block_size": 7}
DSPARK = {"drafter": "dspark", "block_size": 6}
PEAGLE = {"drafter": "peagle", "block_size": 6}
SLIDING = {"windows": (9, None, 11), "causal_layers": "sliding"}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("family", "images", "config"),
    [
        ("llama", 0, DFLASH),
        ("qwen2_5_vl", 2, DFLASH | {"block_size": 12, "windows": (None, None)}),
        ("gemma3", 1, DFLASH | {"embedding_scale": 7.0, "logit_scale": 3.0, "logit_softcap": 2.0}),
        ("llama", 0, DFLASH | SLIDING),
        ("llama", 0, DFLASH | SLIDING | {"window_from_anchor": False}),
        ("llama", 0, DFLASH | {"lookback": 8, "window_from_anchor": False}),
        ("llama", 0, DFLASH | {"causal_layers": "all", "lookback": 2, "rope_scaling": YARN}),
        ("llama", 0, DFLASH | {"hidden_size": 40, "biases": ("qkv", "output")}),
        ("llama", 0, DFLASH | {"sample_from_anchor": True, "aux_boundaries": (0, 4)}),
        ("idefics3", 2, DSPARK),
        ("qwen2_5_vl", 1, DSPARK | SLIDING | {"sample_from_anchor": False, "block_size": 7}),
        ("llama", 0, DSPARK | {"markov_rank": 0, "confidence_inputs": None}),
        ("llama", 0, PEAGLE | {"fc_norm": False, "norm_before_fc": True}),
        ("qwen2_5_vl", 2, PEAGLE | {"image_rows": "vision", "windows": (None, 4)}),
        ("gemma3", 1, PEAGLE | {"image_rows": "blank", "norm_before_residual": True}),
    ],
    ids=str,
)
def test_server_trainer_and_recomputation_agree(zoo, family, images, config, backend):
    case = Case(zoo, family, images, backend, **config)
    served = case.served()
    torch.testing.assert_close(served, case.trained(served), **CLOSE)
    torch.testing.assert_close(served, case.recomputed(served), **CLOSE)


@pytest.mark.parametrize("config", [DSPARK, PEAGLE], ids=str)
def test_a_prompts_chunks_change_no_logit(zoo, config):
    case = Case(zoo, "qwen2_5_vl", 2, **config)
    torch.testing.assert_close(case.served(max_prefill_tokens=7), case.served(), atol=0, rtol=0)


@pytest.mark.parametrize("config", [DFLASH, DSPARK, PEAGLE], ids=str)
def test_a_planted_wrong_aux_layer_is_caught(zoo, config):
    case = Case(zoo, "llama", 0, aux_boundaries=(1, 2, 3), **config)
    wrong = case.draft.config.model_copy(update={"aux_boundaries": (1, 2, 4)})
    with pytest.raises(AssertionError, match="not close"):
        case.assert_server_agrees_with_trainer(replace(case.draft, config=wrong))


@pytest.mark.parametrize(
    ("config", "module"), [(DFLASH, "dflash.drafter"), (PEAGLE, "peagle.drafter")]
)
def test_a_planted_off_by_one_in_the_blocks_positions_is_caught(zoo, monkeypatch, config, module):
    case = Case(zoo, "llama", 0, **config)

    class ShiftedBlocks(StepBuilder):
        def add_chain(self, table, rotary, start, tokens):
            shift = tokens[-1] == case.draft.config.mask_token_id
            super().add_chain(table, lambda position: rotary(position + shift), start, tokens)

    monkeypatch.setattr(f"tgi_eagle.drafts.kinds.{module}.StepBuilder", ShiftedBlocks)
    with pytest.raises(AssertionError, match="not close"):
        case.assert_server_agrees_with_trainer()

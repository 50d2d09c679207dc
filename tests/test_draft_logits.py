"""A broken draft still gives right answers, so its logits are checked directly.

Three computations must agree at every depth of every step: the server's, the trainer's, and a
cache-free one from transformers' parts.
"""

from dataclasses import replace

import pytest
import torch

from tests.support.draft_case import CLOSE, Case
from tests.support.driving import random_draft
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("family", "images", "config"),
    [
        ("llama", 0, {}),
        ("llama", 0, {"fc_norm": False, "norm_output": False, "aux_boundaries": (3, 1)}),
        ("gemma3", 2, {}),
        ("gemma3", 2, {"image_rows": "vision"}),
        ("idefics3", 2, {"image_rows": "vision"}),
        ("qwen2_5_vl", 3, {}),
        ("qwen2_5_vl", 1, {"image_rows": "vision"}),
        ("qwen2_5_vl", 2, {"mrope_section": None}),
        ("qwen2_5_vl", 2, {"mrope_interleaved": True, "mrope_shifted": True}),
        ("gemma3", 1, {"image_rows": "blank", "scaled_embeddings": False, "rms_norm_eps": 1e-2}),
        ("llama", 0, {"windows": (3, None, 7), "query_key_norms": True, "logit_scale": 0.5}),
        ("qwen2_5_vl", 1, {"lookback": 5}),
        ("llama", 0, {"windows": (7, None), "lookback": 4}),
        ("llama", 0, {"fc_norm": False, "norm_before_fc": True, "norm_before_residual": True}),
        ("llama", 0, {"extra_input_norm": True, "final_norm": False, "rope_scaling": YARN}),
        ("llama", 0, {"hidden_size": 40, "biases": ("fc", "qkv", "output", "mlp")}),
        ("llama", 0, {"parallel_heads": 4, "parallel_head_layers": 2, "norm_output": False}),
        ("llama", 0, {"drafter": "eagle1", "biases": ("fc",)}),
        ("gemma3", 1, {"drafter": "eagle1", "windows": (None, None), "image_rows": "vision"}),
    ],
    ids=str,
)
def test_server_trainer_and_recomputation_agree(zoo, family, images, config, backend):
    case = Case(zoo, family, images, backend, **config)
    served = case.served()
    torch.testing.assert_close(served, case.trained(served), **CLOSE)
    torch.testing.assert_close(served, case.recomputed(served), **CLOSE)


def test_a_draft_for_qwen_gets_three_axes(zoo):
    assert random_draft(zoo.target("qwen2_5_vl")).config.mrope_section == (2, 2, 2)


def test_a_stored_head_outranks_the_targets(zoo):
    case = Case(zoo, "llama", 0)
    case.draft.tensors["lm_head.weight"] = torch.randn(len(case.draft.token_ids), 48) / 7
    served = case.served()
    torch.testing.assert_close(served, case.recomputed(served), **CLOSE)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_chunks_that_end_around_an_image_change_no_draft_logit(zoo, family):
    case = Case(zoo, family, 2, image_rows="vision")
    whole, positions = case.served(), case.request.prompt.images[0].positions
    for edge in (positions[0], positions[-1] + 1):
        for budget in (edge - 1, edge, edge + 1):
            torch.testing.assert_close(
                case.served(max_prefill_tokens=budget), whole, atol=0, rtol=0
            )


def test_a_planted_off_by_one_node_position_is_caught(zoo, monkeypatch):
    case = Case(zoo, "llama", 0)

    class ShiftedNodes(StepBuilder):
        def add_nodes(self, table, rotary, *rest):
            super().add_nodes(table, lambda position: rotary(position + 1), *rest)

    monkeypatch.setattr("tgi_eagle.drafts.kinds.eagle.drafter.StepBuilder", ShiftedNodes)
    with pytest.raises(AssertionError, match="not close"):
        case.assert_server_agrees_with_trainer()


def test_a_planted_off_by_one_mrope_layout_is_caught(zoo, monkeypatch):
    case = Case(zoo, "qwen2_5_vl", 1)
    monkeypatch.setattr(EagleConfig, "rotary_layout", lambda _, prompt: prompt.rotary)
    with pytest.raises(AssertionError, match="not close"):
        case.assert_server_agrees_with_trainer()


def test_a_planted_wrong_aux_layer_is_caught(zoo):
    case = Case(zoo, "llama", 0, aux_boundaries=(1, 2, 3))
    wrong = case.draft.config.model_copy(update={"aux_boundaries": (1, 2, 4)})
    with pytest.raises(AssertionError, match="not close"):
        case.assert_server_agrees_with_trainer(replace(case.draft, config=wrong))

"""Drafts for Qwen3 and Qwen3-VL, with the settings that their publishers give them."""

from dataclasses import replace

import pytest
import torch

from tests.support.draft_case import CLOSE, Case
from tests.support.driving import random_draft, random_tensors
from tests.support.layouts import AUX_KEY, MIDLAYER, PLAIN, llama_settings, with_maps, write
from tests.support.zoo import TINY_TRAINING
from tests.test_training import captured, prompts
from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.train.trainer import Trainer

LINEAR = {"mrope_section": None, "mrope_interleaved": False}
INTERLEAVED = {"mrope_section": (4, 2, 2), "mrope_interleaved": True}
ANGELSLIM_VLM = {
    "modal_type": "VLM",
    "target_model_type": "qwen3_vl",
    "tie_word_embeddings": True,
    "rope_scaling": {"type": "default", "rope_type": "default", **INTERLEAVED},
}


def published_settings(draft, architecture, **more):
    return llama_settings(draft.config, architecture, max_position_embeddings=512, **more)


def assert_serves_as(zoo, family, folder, expected, layout):
    """The oracle computes with the draft that was meant, and the server with the one it read."""
    case = Case(zoo, family, 2 if family == "qwen3_vl" else 0, draft=expected)
    loaded = load_draft(folder, case.target)
    assert loaded.layout == layout
    assert torch.equal(loaded.token_ids, expected.token_ids)
    served = case.served(loaded)
    torch.testing.assert_close(served, case.recomputed(served), **CLOSE)
    return loaded


@pytest.mark.parametrize(
    ("family", "architecture", "more", "meaning", "layout"),
    [
        ("qwen3", "LlamaForCausalLMEagle3", {"rope_scaling": None}, {}, "SpecForge"),
        ("qwen3", "Eagle3LlamaForCausalLM", {"target_model_type": "qwen3"}, {}, "AngelSlim"),
        ("qwen3", "Eagle3Qwen3ForCausalLM", {}, {"query_key_norms": True}, "EAGLE"),
        ("qwen3_vl", "Eagle3LlamaForCausalLM", ANGELSLIM_VLM, INTERLEAVED, "AngelSlim"),
        ("qwen3_vl", "LlamaForCausalLMEagle3", ANGELSLIM_VLM, INTERLEAVED, "AngelSlim"),
        ("qwen3_vl", "LlamaForCausalLMEagle3", {"rope_scaling": None}, LINEAR, "SpecForge"),
        ("qwen3_vl", "Eagle3Qwen3vlForCausalLM", {}, LINEAR, "EAGLE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_llama_style_drafts(zoo, tmp_path, family, architecture, more, meaning, layout):
    draft = random_draft(zoo.target(family), **PLAIN | meaning, aux_boundaries=(2, 2, 1))
    assert draft.config.head_dim * draft.config.num_attention_heads != draft.config.hidden_size
    draft.tensors.update(random_tensors({"lm_head.weight": (len(draft.token_ids), 48)}))
    write(tmp_path, published_settings(draft, architecture, **more), with_maps(draft), MIDLAYER)
    loaded = assert_serves_as(zoo, family, tmp_path, draft, layout)
    is_in_doubt = layout == "AngelSlim" and family == "qwen3"
    assert ("it trains at 10000" in str(loaded.assumptions)) == is_in_doubt


def test_speculators_counts_tokens_though_it_copies_interleaved_mrope(zoo, tmp_path):
    meaning = {"query_key_norms": True, "norm_before_residual": True, "aux_boundaries": (1, 2, 3)}
    draft = random_draft(zoo.target("qwen3_vl"), **PLAIN | LINEAR | meaning)
    layer = published_settings(draft, "Qwen3ForCausalLM", model_type="qwen3")
    layer["rope_parameters"] = {"rope_theta": layer.pop("rope_theta"), **INTERLEAVED}
    settings = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    write(tmp_path, settings | {AUX_KEY: [1, 2, 3], "norm_before_residual": True}, with_maps(draft))
    assert_serves_as(zoo, "qwen3_vl", tmp_path, draft, "speculators")


def test_deepspec_lists_the_outputs_of_five_layers_and_keeps_the_vocabulary(zoo, tmp_path):
    target = zoo.target("qwen3")
    vocab = target.spec.vocab_size
    meaning = {"query_key_norms": True, "aux_boundaries": (1, 2, 3, 2, 1)}
    draft = random_draft(target, **PLAIN | meaning, draft_vocab_size=vocab)
    whole = random_tensors({f"{name}.weight": (vocab, 48) for name in ("lm_head", "embed_tokens")})
    draft = replace(draft, tensors=draft.tensors | whole, token_ids=torch.arange(vocab))
    settings = published_settings(draft, "Qwen3Eagle3Model", layer_types=["full_attention"])
    settings |= {"target_layer_ids": [0, 1, 2, 1, 0], "num_target_layers": 4}
    del settings["draft_vocab_size"]
    assert_serves_as(zoo, "qwen3", write(tmp_path, settings, draft.tensors), draft, "DeepSpec")

    for changes, fault in [
        ({"num_hidden_layers": 2}, "num_hidden_layers must be 1"),
        ({"num_target_layers": 36}, "target_layers is 36, but the target has 4"),
    ]:
        with pytest.raises(SetupError, match=fault):
            load_draft(write(tmp_path, settings | changes, draft.tensors), target)


def test_a_draft_that_sees_images_gets_only_their_main_features(zoo):
    case = Case(zoo, "qwen3_vl", 2, image_rows="vision", **INTERLEAVED)
    served = case.served()
    torch.testing.assert_close(served, case.trained(served), **CLOSE)
    torch.testing.assert_close(served, case.recomputed(served), **CLOSE)


def test_a_draft_that_sees_images_learns_from_captured_features(zoo, tmp_path):
    target = zoo.target("qwen3_vl")
    sample = captured(target, prompts(tmp_path, "qwen3_vl", 1), tmp_path / "features")[0]
    main = replace(sample, image_embeddings=sample.image_embeddings[:, :48])
    assert len(sample.image_positions) and sample.image_embeddings.shape[1] == 3 * 48

    def loss(features):
        trainer = Trainer(random_draft(target, image_rows="vision"), target, TINY_TRAINING)
        return trainer.learn([features], 8, learning_rate=0.01, update=0)

    assert loss(sample) == loss(main) > 0


@pytest.mark.parametrize("layout", ["speculators", "specforge"])
def test_our_draft_keeps_interleaved_mrope_through_an_export(zoo, tmp_path, layout):
    target = zoo.target("qwen3_vl")
    draft = load_draft(zoo.trained_draft("qwen3_vl"), target)
    assert draft.config.model_dump(include=set(INTERLEAVED)) == INTERLEAVED
    export_draft(draft, target, layout, tmp_path)
    assert load_draft(tmp_path, target).config == draft.config

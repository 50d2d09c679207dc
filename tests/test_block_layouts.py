"""The layouts of DFlash, DSpark and P-EAGLE, read, refused and written. `peers/` has the logits."""

import json
import shutil
from fnmatch import fnmatch

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from tests.support.driving import random_draft, random_tensors
from tests.support.layouts import AUX_KEY, llama_settings, with_maps, write
from tgi_eagle.cli import app
from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.checkpoint import (
    load_draft,
    locate_draft,
    locate_language_model,
    named_target,
    save_draft,
)
from tgi_eagle.drafts.config import EMBEDDINGS, HEAD
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.drafts.overrides import parse_overrides

BLOCK = {"block_size": 6, "mask_token_id": 7, "aux_boundaries": (1, 2, 3), "windows": (None, None)}
NESTED = {"mask_token_id": 7, "target_layer_ids": [0, 1, 2]}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
MIXED["use_sliding_window"] = True


@pytest.fixture
def llama(zoo):
    return zoo.target("llama")


def whole_vocabulary(target, kind, **changes):
    vocab = target.spec.vocab_size
    draft = random_draft(target, kind, **BLOCK | changes, draft_vocab_size=vocab)
    return Draft(draft.config, draft.tensors, torch.arange(vocab))


def qwen3_settings(draft, architecture, **more):
    settings = llama_settings(draft.config, architecture, model_type="qwen3")
    del settings["draft_vocab_size"], settings["max_position_embeddings"]
    return settings | more


def write_zlab(folder, draft, nested=None, **more):
    settings = {"block_size": 6, "num_target_layers": 4, "dflash_config": NESTED | (nested or {})}
    return write(folder, qwen3_settings(draft, "DFlashDraftModel") | settings | more, draft.tensors)


def write_speculators(folder, draft, layer=None, **more):
    settings = {
        "architectures": ["DFlashDraftModel"],  # as z-lab's
        "speculators_model_type": draft.config.kind,
        "transformer_layer_config": qwen3_settings(draft, "Qwen3ForCausalLM", **layer or {}),
        "block_size": 6,
        "mask_token_id": 7,
        AUX_KEY if draft.config.kind == "peagle" else "aux_hidden_state_layer_ids": [1, 2, 3],
    }
    return write(folder, settings | more, with_maps(draft))


def assert_read_as(folder, expected, target, layout, assumed):
    loaded = load_draft(folder, target)
    unstated = {"target_model_id", "target_fingerprint"}
    assert loaded.config.model_dump(exclude=unstated) == expected.config.model_dump(
        exclude=unstated
    )
    torch.testing.assert_close(loaded.tensors, expected.tensors, atol=0, rtol=0)
    assert torch.equal(loaded.token_ids, expected.token_ids)
    assert loaded.layout == layout
    names = {text.split()[0] for text in loaded.assumptions}
    assert ("aux_boundaries" in names) == (loaded.config.kind != "peagle")
    assert names - {"aux_boundaries"} == set(assumed.split())


@pytest.mark.parametrize(
    ("nested", "settings", "meant", "assumed"),
    [
        ({}, {"sliding_window": 9, "markov_head_type": None, "attention_sink_bias": False}, {}, ""),
        ({}, {"architectures": ["Qwen3ForCausalLM"]}, {}, ""),
        ({"block_size": 4}, {}, {"block_size": 4}, ""),
        ({}, {"block_size": None}, {"block_size": 16}, "block_size"),
        ({}, {"dflash_config": None, **NESTED}, {}, ""),
        ({"target_layer_ids": None}, {}, {"aux_boundaries": (2, 2)}, ""),
        ({"target_layer_ids": None}, {}, {"aux_boundaries": (3,), "windows": (None,)}, ""),
        ({}, {"max_position_embeddings": 64}, {"lookback": 64}, "lookback"),
        ({}, {"rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}, {}, ""),
        ({"causal": True}, {}, {"causal_layers": "all"}, ""),
        ({"novelty": 1}, {}, {}, "dflash_config.novelty"),
        (
            {},
            MIXED,
            {"windows": (9, None), "causal_layers": "sliding"},
            "causal_layers window_from_anchor",
        ),
        (
            {},
            MIXED | {"layer_types": None, "max_window_layers": 1},
            {"windows": (None, 9), "causal_layers": "sliding"},
            "causal_layers window_from_anchor",
        ),
        (
            {"causal": True},
            MIXED | {"is_causal": False, "use_sliding_window": False},
            {"windows": (9, None)},
            "sliding_window window_from_anchor",
        ),
        ({"use_swa": True, "swa_window_size": 8}, {}, {"windows": (8, 8)}, "window_from_anchor"),
        (
            {"input_embedding_scale": 3, "output_multiplier": 0.5},
            {"final_logit_softcapping": 30},
            {"embedding_scale": 3, "logit_scale": 0.5, "logit_softcap": 30},
            "",
        ),
    ],
    ids=str,
)
def test_zlab(llama, tmp_path, nested, settings, meant, assumed):
    draft = whole_vocabulary(llama, "dflash", window_from_anchor=False, **meant)
    write_zlab(tmp_path, draft, nested, **settings)
    assert_read_as(tmp_path, draft, llama, "z-lab", f"sample_from_anchor {assumed}")
    assert locate_language_model(str(tmp_path)) is None
    assert locate_draft(str(tmp_path)) == tmp_path


def test_a_markov_head_whose_vocabulary_is_padded_otherwise_fits(llama, tmp_path):
    draft, vocab = whole_vocabulary(llama, "dspark"), llama.spec.vocab_size
    longer = {n: torch.cat([t, t[:2]]) for n, t in draft.tensors.items() if "markov" in n}
    padded = Draft(draft.config, draft.tensors | longer, draft.token_ids)
    folder = write_zlab(tmp_path, padded, {"projector_type": "dspark"}, vocab_size=vocab + 2)
    torch.testing.assert_close(load_draft(folder, llama).tensors, draft.tensors, atol=0, rtol=0)


def test_a_dropped_embedding_factor_and_a_last_layer_are_noted(zoo, tmp_path):
    gemma = zoo.target("gemma3")
    write_zlab(tmp_path, whole_vocabulary(gemma, "dflash"), {"target_layer_ids": [0, 1, 3]})
    assumed = " ".join(load_draft(tmp_path, gemma).assumptions)
    assert "embedding_scale is 1.0, since" in assumed and "before the final norm" in assumed


@pytest.mark.parametrize("shift_label", [True, False])
def test_dspark_in_zlabs_layout(llama, tmp_path, shift_label):
    meant = {"markov_rank": 5, "window_from_anchor": False, "sample_from_anchor": shift_label}
    draft = whole_vocabulary(llama, "dspark", **meant)
    nested = {"projector_type": "dspark", "markov_rank": 5, "shift_label": shift_label}
    assert_read_as(write_zlab(tmp_path, draft, nested), draft, llama, "z-lab", "")


@pytest.mark.parametrize("confidence", ["state", "state_and_markov"])
def test_a_confidence_head_is_read_by_the_drafts_own_width(llama, tmp_path, confidence):
    meant = {"hidden_size": 40, "markov_rank": 8, "confidence_inputs": confidence}
    draft = whole_vocabulary(llama, "dspark", window_from_anchor=False, **meant)
    nested, width = {"projector_type": "dspark", "shift_label": True}, llama.spec.hidden_size
    folder = write_zlab(tmp_path, draft, nested, target_hidden_size=width)
    assert_read_as(folder, draft, llama, "z-lab", "")


@pytest.mark.parametrize(
    ("rank", "confidence"), [(5, "state_and_markov"), (5, "state"), (0, None)], ids=str
)
def test_deepspec_samples_from_the_anchor_also_without_a_markov_head(
    llama, tmp_path, rank, confidence
):
    meant = {"markov_rank": rank, "confidence_inputs": confidence, "aux_boundaries": (0, 3)}
    draft = whole_vocabulary(llama, "dspark", window_from_anchor=False, **meant)
    draft.tensors.update(random_tensors(draft.config.optional_shapes()))
    settings = {"target_layer_ids": [-1, 2], "num_target_layers": 4, "markov_rank": rank}
    settings |= {"block_size": 6, "mask_token_id": 7, "target_model_name_or_path": "some/target"}
    write(tmp_path, qwen3_settings(draft, "Qwen3DSparkModel", **settings), draft.tensors)
    assert_read_as(tmp_path, draft, llama, "DeepSpec", "sample_from_anchor")
    assert named_target(tmp_path) == "some/target"


@pytest.mark.parametrize(
    ("kind", "layer", "settings", "meant", "assumed"),
    [
        ("dflash", {}, {}, {"causal_layers": "sliding"}, "causal_layers sample_from_anchor"),
        (
            "dflash",
            MIXED,
            {"sliding_window_non_causal": True, "sample_from_anchor": True, "block_size": None},
            {"windows": (10, None), "sample_from_anchor": True, "block_size": 8},
            "window_from_anchor block_size",
        ),
        (
            "dspark",
            {"rope_parameters": {"sliding_attention": {"rope_theta": 70}, "full_attention": {}}},
            {"sliding_window_non_causal": True},
            {"markov_rank": 5, "rope_theta": 70},
            "sample_from_anchor",
        ),
        (
            "peagle",
            {},
            {"speculators_config": {"proposal_methods": [{"speculative_tokens": 6}]}},
            {"fc_norm": False, "norm_output": False, "scaled_embeddings": False},
            "block_size image_rows norm_before_residual",
        ),
    ],
    ids=str,
)
def test_speculators(llama, tmp_path, kind, layer, settings, meant, assumed):
    draft = random_draft(llama, kind, **BLOCK | meant)
    write_speculators(tmp_path, draft, layer, **settings)
    assert_read_as(tmp_path, draft, llama, "speculators", assumed)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the folder `remote` as any repository, into the folder `cache`."""

    def download(name, revision, allow_patterns):
        (tmp_path / "cache").mkdir(exist_ok=True)
        for path in (tmp_path / "remote").iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, tmp_path / "cache")
        return tmp_path / "cache"

    monkeypatch.setattr("tgi_eagle.loading.checkpoint.snapshot_download", download)
    return tmp_path / "remote"


def assert_refused_before_its_weights(hub, pattern):
    with pytest.raises(SetupError, match=pattern):
        locate_language_model("some/draft") or locate_draft("some/draft")
    assert not (hub.with_name("cache") / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("nested", "settings", "pattern"),
    [
        ({}, {"architectures": ["DFlash2DraftModel"]}, "DFlash 2 "),
        ({"conv_kernel_size": 2}, {}, "conv_kernel_size is 2, and DFlash 2"),
        ({"selector_rank": 256}, {}, "DFlash 2"),
        ({}, {"speculators_model_type": "dflash2"}, "DFlash 2"),
        ({}, {"speculators_model_type": "xpress"}, "XPress"),
        ({}, {"speculators_model_type": "mtp"}, "MTP"),
        ({}, {"speculators_model_type": "dspine"}, "dspine is not a drafter"),
        ({}, {"model_type": "muse_glimmer_assistant"}, "Muse Glimmer"),
        ({}, {"architectures": ["Gemma4DSparkModel"]}, "Gemma 4 layers"),
        ({}, {"architectures": ["DFlashLagunaForCausalLM"]}, "Laguna.* is not a drafter"),
        ({"projector_type": "domino"}, {}, "projector_type is 'domino'"),
        ({"markov_head_type": "gated"}, {}, "markov_head_type is 'gated'"),
        ({}, {"speculators_model_type": "dspark", "markov_head_type": "rnn"}, "'rnn'"),
        ({"attention_sink_bias": True}, {}, "attention sink"),
        ({}, {"add_swa_attention_sink_bias": True}, "attention sink"),
        ({"attention_value_scale": 0.6}, {}, "attention_value_scale"),
        ({"use_aux_hidden_state": False}, {}, "use_aux_hidden_state"),
        ({}, {"rope_is_neox_style": False}, "rope_is_neox_style is False"),
        ({}, {"transformer_layer_config": {"is_neox_style": False}}, "is_neox_style is False"),
        ({}, {"partial_rotary_factor": 0.5}, "partial rotary"),
        ({}, {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({}, {"transformer_layer_config": {}}, "speculators_model_type is missing"),
        ({}, {"dflash_config": [1]}, "dflash_config must be an object"),
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name(llama, hub, nested, settings, pattern):
    write_zlab(hub, whole_vocabulary(llama, "dflash"), nested, **settings)
    assert_refused_before_its_weights(hub, pattern)


def test_a_mask_embedding_is_refused(llama, hub):
    write_zlab(hub, whole_vocabulary(llama, "dflash"))
    torch.save(torch.zeros(48), hub / "mask_embedding.pt")
    assert_refused_before_its_weights(hub, "mask_embedding.pt")


def test_peagle_in_another_layout_is_refused(llama, hub):
    draft = random_draft(llama, "peagle")
    write(
        hub, llama_settings(draft.config, "LlamaForCausalLMEagle3", ptd_token_id=7), draft.tensors
    )
    assert_refused_before_its_weights(hub, "P-EAGLE .* only in the speculators layout")


def test_gguf_is_refused(tmp_path):
    (tmp_path / "dflash.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "dflash.gguf"):
        with pytest.raises(SetupError, match="GGUF, which is not supported"):
            locate_draft(str(path))


@pytest.mark.parametrize(
    ("nested", "settings", "pattern"),
    [
        ({"mask_token_id": None}, {}, "mask_token_id is missing; .* mask_token_id=N"),
        ({"mask_token_id": 10**6}, {}, "mask_token_id must be below the vocabulary's"),
        (
            {"target_layer_ids": [1, 9, 33]},
            {"num_target_layers": 36},
            "is 36, but the target has 4",
        ),
        ({"target_layer_ids": [1, 9, 33]}, {"num_target_layers": None}, "not exceed the 4 layers"),
        ({"target_layer_ids": [1, 2]}, {}, r"fc.weight has shape \[48, 144\]"),
        ({"target_layer_ids": "0,1,2"}, {}, "target_layer_ids must be a list of integers"),
        ({"causal": "false"}, {}, "causal must be true or false"),
        ({"projector_type": "dspark", "markov_rank": 5}, {}, "markov_w1.weight is missing"),
        ({}, {"num_target_layers": "4"}, "num_target_layers must be an integer"),
        ({}, {"layer_types": ["linear_attention"] * 2}, "layer_types must be"),
        ({}, {"layer_types": ["full_attention"]}, "for each of its 2 layers"),
        ({}, MIXED | {"sliding_window": None}, "sliding_window is missing"),
        ({}, {"rope_scaling": {"rope_dim": 4}}, "rope_dim"),
        ({}, {"rope_parameters": {"full_attention": {}}}, "for each type of layer"),
    ],
    ids=str,
)
def test_loading_is_strict(llama, tmp_path, nested, settings, pattern):
    write_zlab(tmp_path, whole_vocabulary(llama, "dflash"), nested, **settings)
    with pytest.raises(SetupError, match=pattern):
        load_draft(tmp_path, llama)


def test_overrides_replace_assumptions_and_supply_a_mask(llama, tmp_path):
    write_zlab(tmp_path, whole_vocabulary(llama, "dflash"), {"mask_token_id": None}, **MIXED)
    given = "mask_token_id=3 aux_boundaries=0,1,2 causal_layers=none window_from_anchor=true"
    given += " sample_from_anchor=true block_size=4 embedding_scale=2.5 rope_theta=1e4 lookback=20"
    overrides = parse_overrides(given.split())
    draft = load_draft(tmp_path, llama, overrides)
    assert draft.config.model_dump(mode="json", include=set(overrides)) == overrides
    assert draft.assumptions == []


@pytest.mark.parametrize(
    ("kind", "override"),
    [
        ("dflash", "image_rows=vision"),
        ("dspark", "mrope_section=null"),
        ("peagle", "sample_from_anchor=true"),
        ("peagle", "norm_output=true"),
        ("eagle3", "block_size=4"),
    ],
)
def test_an_override_of_another_kind_is_refused(llama, tmp_path, kind, override):
    save_draft(random_draft(llama, kind), tmp_path)
    with pytest.raises(SetupError, match=f"{override.split('=')[0]} does not apply to {kind}"):
        load_draft(tmp_path, llama, parse_overrides([override]))


@pytest.mark.parametrize(
    ("family", "kind", "changes", "notes"),
    [
        ("llama", "dflash", {}, []),
        ("gemma3", "dspark", {}, ["vLLM cannot use"]),
        ("qwen2_5_vl", "dspark", {"markov_rank": 0, "confidence_inputs": "state"}, []),
        ("llama", "dspark", {"lookback": 9}, ["vLLM measures a window from each row"]),
        ("llama", "dflash", {"causal_layers": "sliding"}, []),
        ("llama", "dflash", {"causal_layers": "all"}, ["just the sliding layers causal"]),
        (
            "llama",
            "dflash",
            {"windows": (9, None), "causal_layers": "sliding", "window_from_anchor": False},
            ["every layer causal", "V2_MODEL_RUNNER", "trainer measures a window from the anchor"],
        ),
        ("llama", "peagle", {}, ["does not read the fc_norm"]),
        ("qwen2_5_vl", "peagle", {"fc_norm": False}, ["--no-mrope"]),
    ],
    ids=str,
)
def test_an_export_is_read_back_as_the_same_draft(zoo, tmp_path, family, kind, changes, notes):
    target = zoo.target(family)
    draft = random_draft(target, kind, **changes)
    given = export_draft(draft, target, "speculators", tmp_path)
    assert len(given) == len(notes) and all(map(str.__contains__, given, notes))
    loaded = load_draft(tmp_path, target)
    assert (loaded.config, loaded.assumptions) == (draft.config, [])
    assert torch.equal(loaded.token_ids, draft.token_ids)
    expected = draft.tensors_with_head(target)
    if kind == "peagle":
        expected[EMBEDDINGS] = target.read_embeddings()
    torch.testing.assert_close(loaded.tensors, expected, atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize(("from_anchor", "written"), [(True, 8), (False, 9)])
def test_an_exported_window_leaves_the_anchor_out(llama, tmp_path, from_anchor, written):
    draft = random_draft(llama, "dflash", **BLOCK, lookback=9, window_from_anchor=from_anchor)
    export_draft(draft, llama, "speculators", tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    assert settings["transformer_layer_config"]["sliding_window"] == written
    assert settings["sliding_window_non_causal"] is True


@pytest.mark.parametrize("name", [EMBEDDINGS, HEAD])
def test_rows_that_the_trainer_would_replace_are_noted(llama, tmp_path, name):
    draft = whole_vocabulary(llama, "dflash")
    rows = llama.read_head(draft.token_ids) if name == HEAD else llama.read_embeddings()
    draft.tensors[name] = rows
    assert export_draft(draft, llama, "speculators", tmp_path) == []
    draft.tensors[name] = rows + 1
    assert "in place of its own" in export_draft(draft, llama, "speculators", tmp_path)[0]


def test_the_command_converts_zlabs_draft(llama, tmp_path):
    draft = whole_vocabulary(llama, "dflash", window_from_anchor=False)
    arguments = ["export", write_zlab(tmp_path / "z", draft), "--format", "speculators"]
    arguments += ["--model-id", llama.model_id, "--out", tmp_path / "out"]
    assert CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).exit_code == 0
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), draft.tensors)


@pytest.mark.parametrize(
    ("kind", "changes", "layout", "pattern"),
    [
        ("dflash", {}, "specforge", "this one is dflash; use --format speculators"),
        ("dspark", {}, "specforge", "this one is dspark"),
        ("peagle", {}, "specforge", "this one is peagle"),
        ("dflash", {"embedding_scale": 2}, "speculators", "embedding_scale"),
        ("dflash", {"logit_scale": 2}, "speculators", "logit_scale"),
        ("dspark", {"logit_softcap": 2}, "speculators", "logit_softcap"),
        ("dflash", {"query_key_norms": False}, "speculators", "without query_key_norms"),
        ("dflash", {"biases": ("mlp",)}, "speculators", "biases in the MLP"),
        ("dflash", {"windows": (5, 6)}, "speculators", "windows of several sizes"),
        ("dflash", {"lookback": 1}, "speculators", "a window of the anchor alone"),
        ("dflash", {"hidden_size": 40}, "speculators", "hidden size"),
        ("peagle", {"extra_input_norm": True}, "speculators", "extra_input_norm"),
    ],
    ids=str,
)
def test_what_a_layout_cannot_express_is_refused(llama, tmp_path, kind, changes, layout, pattern):
    with pytest.raises(SetupError, match=pattern):
        export_draft(random_draft(llama, kind, **changes), llama, layout, tmp_path)
    assert not any(tmp_path.iterdir())

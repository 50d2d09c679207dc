"""Each trainer's layout is read as the draft that it describes. `peers/` asks the trainers."""

import json
import logging
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.checkpoints import chat_parts, edit_json
from tests.support.driving import (
    answer,
    assert_same_answer,
    make_engine,
    make_request,
    random_draft,
    random_tensors,
)
from tests.support.layouts import AUX_KEY, MIDLAYER, PLAIN, llama_settings, with_maps, write
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft, save_draft, validated
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.drafts.layouts import Source, recognise
from tgi_eagle.engine.builder import load_engine
from tgi_eagle.train.start import warm_start

SPECFORGE = "LlamaForCausalLMEagle3"
PUBLISHED = Path(__file__).parents[2] / "shared" / "reference" / "draft-configs"


def assert_read_as(folder, expected, target, layout):
    loaded = load_draft(folder, target)
    unstated = {"target_model_id", "target_fingerprint"}
    stated = expected.config.model_dump(exclude=unstated) | {"lookback": 16}  # its context
    assert loaded.config.model_dump(exclude=unstated) == stated
    torch.testing.assert_close(loaded.tensors, expected.tensors, atol=0, rtol=0)
    assert torch.equal(loaded.token_ids, expected.token_ids)
    assert loaded.layout == layout

    engine = make_engine(target, create_drafter(loaded, target), speculate=6)
    request = make_request(target, chat_parts(int(target.input_processor.takes_images)))
    drafted = answer(engine, request)
    assert_same_answer(drafted, answer(make_engine(target), request))
    assert drafted.stats.drafted and not engine.head.failures
    return loaded


@pytest.fixture
def llama(zoo):
    return zoo.target("llama")


@pytest.fixture
def qwen(zoo):
    return zoo.target("qwen2_5_vl")


def test_the_authors_eagle3_in_a_bin_file_with_another_hidden_size(llama, tmp_path):
    draft = random_draft(llama, **PLAIN, hidden_size=40, aux_boundaries=(2, 2, 1), rope_theta=1e4)
    settings = llama_settings(draft.config, "LlamaForCausalLM", target_hidden_size=48)
    del settings["rope_theta"]
    write(tmp_path, settings, with_maps(draft), MIDLAYER, "pytorch_model.bin")
    loaded = assert_read_as(tmp_path, draft, llama, "EAGLE")
    assert "rope_theta is 10000.0, since the config names none" in loaded.assumptions
    assert "aux_boundaries is [2, 2, 1], since the config lists no layers" in loaded.assumptions


def test_the_authors_eagle1_borrows_the_whole_head(llama, tmp_path):
    vocab = llama.spec.vocab_size
    draft = random_draft(llama, "eagle1", **PLAIN, biases=("fc",), draft_vocab_size=vocab)
    draft.tensors.update(random_tensors({"embed_tokens.weight": (vocab, 48)}))
    draft.token_ids.set_(torch.arange(vocab))
    settings = llama_settings(draft.config, "LlamaForCausalLM")
    del settings["draft_vocab_size"]
    write(tmp_path, settings, draft.tensors, file="pytorch_model.bin")
    assert_read_as(tmp_path, draft, llama, "EAGLE")


def test_specforge_counts_outputs_and_shifts_mrope(qwen, tmp_path):
    changes = {"aux_boundaries": (1, 2, 3), "mrope_shifted": True, "fc_norm": True}
    draft = random_draft(qwen, **PLAIN | changes)
    settings = llama_settings(draft.config, SPECFORGE, fc_norm=True, norm_output=True)
    settings |= {"eagle_config": {AUX_KEY: [0, 1, 2]}, "sliding_window": 4}
    settings["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 2, 2]}
    write(tmp_path, settings, with_maps(draft), MIDLAYER)
    assert_read_as(tmp_path, draft, qwen, "SpecForge")


def test_angelslim_interleaves_mrope(qwen, tmp_path):
    draft = random_draft(qwen, **PLAIN, aux_boundaries=(1, 3, 4), mrope_interleaved=True)
    settings = llama_settings(draft.config, "Eagle3LlamaForCausalLM", tie_word_embeddings=True)
    settings |= {"aux_hidden_states_layer_ids": [0, 2, 3]}
    settings["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 2, 2]}
    write(tmp_path, settings, with_maps(draft), MIDLAYER)
    assert_read_as(tmp_path, draft, qwen, "AngelSlim")


def test_speculators_with_layers_windows_and_copied_mrope(qwen, tmp_path):
    changes = {"windows": (5, None), "query_key_norms": True, "norm_before_fc": True}
    changes |= {"norm_before_residual": True, "norm_output": True, "mrope_section": None}
    draft = random_draft(qwen, **PLAIN | changes, aux_boundaries=(1, 4))
    layer = llama_settings(draft.config, "Qwen3ForCausalLM", sliding_window=5)
    layer["layer_types"] = ["sliding_attention", "full_attention"]
    layer["rope_parameters"] = {"rope_theta": layer.pop("rope_theta"), "mrope_section": [2, 2, 2]}
    settings = {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    settings |= {AUX_KEY: [1, 4], "norm_before_fc": True, "norm_output": True}
    write(tmp_path, settings, with_maps(draft))
    assert_read_as(tmp_path, draft, qwen, "speculators")


def test_modelopt_with_megatrons_names_and_parallel_heads(zoo, tmp_path):
    target = zoo.target("gemma3")
    changes = {"image_rows": "vision", "scaled_embeddings": True, "windows": (None, None)}
    draft = random_draft(target, **PLAIN | changes, aux_boundaries=(1, 2, 4), parallel_heads=2)
    draft.tensors.update(random_tensors({"heads.lm_head.weight": (len(draft.token_ids), 48)}))
    nested = {AUX_KEY: [1, 2, 4], "use_last_layernorm": True, "use_aux_hidden_state": True}
    nested |= {"parallel_draft_step": 3, "parallel_draft_heads_num_layers": 1}
    renames = {r"layers\.1\.input_layernorm": "layers.1.hidden_norm", r"layers\.": "midlayer."}
    renames[r"heads\.(\d)\.(\d)"] = r"heads.\1.medusa_layers.\2.linear"
    renames[r"heads\."] = "parallel_draft_heads."
    settings = llama_settings(draft.config, SPECFORGE, eagle_config=nested, rope_scaling=None)
    write(tmp_path, settings, {**draft.tensors, "d2t": draft.offsets()}, renames)
    loaded = assert_read_as(tmp_path, draft, target, "ModelOpt")
    assert "look like boundaries" in " ".join(loaded.assumptions)


@pytest.fixture
def foreign(llama, tmp_path):
    draft = random_draft(llama, **PLAIN)

    def save(renames=None, tensors=None, **changes):
        settings = llama_settings(draft.config, SPECFORGE) | changes
        return write(
            tmp_path, settings, with_maps(draft) | (tensors or {}), MIDLAYER | (renames or {})
        )

    return save


def test_both_spellings_of_the_rope_base_are_read(llama, foreign):
    old = load_draft(foreign(rope_theta=1e6), llama).config
    new = foreign(rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    assert load_draft(new, llama).config == old
    assert old.rope_theta == 1e6


@pytest.mark.parametrize(
    ("changes", "lookback"),
    [
        ({"max_position_embeddings": 511}, 511),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 16),
        ({"max_position_embeddings": 512}, None),  # the target's own
        ({"max_position_embeddings": None}, None),
        ({"max_position_embeddings": 128.0}, 128),
        ({"max_position_embeddings": "128"}, 128),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 32.0}}, None),
        ({"layer_types": ["sliding_attention"], "sliding_window": 64}, None),
        ({"tgi_eagle": {"lookback": None}}, None),  # our export, for a shorter context
    ],
    ids=str,
)
def test_a_draft_looks_back_no_further_than_it_learnt(llama, foreign, changes, lookback):
    draft = load_draft(foreign(**changes), llama)
    assert draft.config.lookback == lookback
    assert (f"lookback is {lookback}, since" in str(draft.assumptions)) == bool(lookback)


@pytest.mark.parametrize("context", ["2k", 0, -1, 128.5, True, [128]], ids=str)
def test_a_context_that_is_no_length_is_named_and_sets_no_lookback(llama, foreign, context):
    draft = load_draft(foreign(max_position_embeddings=context), llama)
    assert draft.config.lookback is None
    assert any(f"max_position_embeddings is {context!r}" in each for each in draft.assumptions)


def test_an_override_or_more_training_lifts_an_assumed_lookback(llama, foreign):
    lifted = load_draft(foreign(), llama, {"lookback": None})
    assert lifted.config.lookback is None and "lookback" not in str(lifted.assumptions)
    assert warm_start(load_draft(foreign(), llama)).config == lifted.config
    assert warm_start(load_draft(foreign(), llama, {"lookback": 9})).config.lookback == 9


def test_a_vocabulary_that_is_padded_otherwise_fits(llama, foreign):
    vocab = llama.spec.vocab_size
    table = torch.randn(vocab - 2, 48)
    folder = foreign(tensors={"embed_tokens.weight": table}, vocab_size=vocab - 2)
    assert torch.equal(load_draft(folder, llama).tensors["embed_tokens.weight"][:-2], table)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"renames": {"fc": "fuse"}}, "fuse.weight is not part of this draft, and fc.weight is"),
        ({"renames": {"d2t": "t2d"}}, "d2t is missing"),
        ({"tensors": {"mask_hidden": torch.zeros(3)}}, "mask_hidden is not part"),
        (
            {"tensors": {"norm.weight": torch.zeros(48, dtype=torch.int8)}},
            "norm.weight is quantised",
        ),
        ({"fc_norm": True}, "fc_norm.0.weight is missing"),
        ({"architectures": ["PEagleDraftModel"]}, "PEagleDraftModel.* is not a drafter"),
        ({"architectures": ["X"], "speculators_model_type": "hydra"}, "hydra is not a drafter"),
        ({"quantization_config": {"bits": 8}}, "quantised drafts"),
        ({"hidden_size": None}, "config.json: hidden_size is missing"),
        ({"hidden_size": "wide"}, "config.json: .*hidden_size must be a number"),
        ({"vocab_size": "279"}, "vocab_size must be a number, not '279'"),
        ({"num_hidden_layers": 1.0}, "num_hidden_layers must be an integer"),
        ({"vocab_size": 32000}, "vocab_size is 32000, but the target has"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({AUX_KEY: [2, 16, 29]}, "aux_boundaries must not exceed the 4 layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_loading_is_strict(llama, foreign, changes, pattern):
    with pytest.raises(SetupError, match=pattern):
        load_draft(foreign(**changes), llama)


def test_a_whole_model_is_not_taken_for_a_draft(zoo, llama):
    with pytest.raises(SetupError, match=r"LlamaForCausalLM.* is not a drafter"):
        load_draft(zoo.folder("llama"), llama)


def test_a_bin_file_runs_no_code(llama, foreign, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (foreign() / "model.safetensors").unlink()
    torch.save({"fc.weight": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="holds more than tensors"):
        load_draft(tmp_path, llama)
    assert not (tmp_path / "ran").exists()


def test_start_up_logs_what_it_assumed_and_takes_overrides(llama, foreign, caplog):
    caplog.set_level(logging.INFO, "tgi_eagle")
    options = {"model_id": llama.model_id, "draft": str(foreign())}
    load_engine(ModelOptions(**options))
    assert "Assumed: aux_boundaries is [2, 2, 1]" in caplog.text
    caplog.clear()
    overrides = ["aux_boundaries=0,1,3", "norm_before_residual=true"]
    assert load_engine(ModelOptions(**options, draft_override=overrides)).head.aux_layer_ids == (
        0,
        1,
        3,
    )
    assert "Assumed: aux" not in caplog.text
    with pytest.raises(SetupError, match="with --draft-override: image_rows"):
        load_engine(ModelOptions(**options, draft_override=["image_rows=grey"]))


def test_a_draft_for_other_weights_draws_a_warning(llama, tmp_path, caplog):
    save_draft(random_draft(llama), tmp_path)
    load_engine(ModelOptions(llama.model_id, draft=str(tmp_path), dtype="float32"))
    assert "other weights" not in caplog.text
    edit_json(tmp_path / "config.json", target_fingerprint="0")
    load_engine(ModelOptions(llama.model_id, draft=str(tmp_path)))
    assert "other weights" in caplog.text


@pytest.mark.parametrize("layout", ["speculators", "specforge"])
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen2_5_vl"])
def test_an_export_is_read_back_as_the_same_draft(zoo, tmp_path, family, layout):
    target = zoo.target(family)
    draft = random_draft(target, image_rows="vision" if family == "gemma3" else "placeholder")
    export_draft(draft, target, layout, tmp_path)
    loaded = load_draft(tmp_path, target)
    assert (loaded.config, loaded.assumptions) == (draft.config, [])
    assert torch.equal(loaded.token_ids, draft.token_ids)
    embeddings = zoo.oracle(family).model.get_input_embeddings()(
        torch.arange(draft.config.vocab_size)
    )
    expected = draft.tensors_with_head(target) | {"embed_tokens.weight": embeddings}
    torch.testing.assert_close(loaded.tensors, expected, check_dtype=False)

    settings = json.loads((tmp_path / "config.json").read_text())
    assert (settings[AUX_KEY], settings["eagle_config"][AUX_KEY]) == ([0, 2, 4], [-1, 1, 3])


@pytest.mark.parametrize("windows", [(None,), (None, None), (9, None)])
def test_vllm_gets_a_lookback_as_a_sliding_window(llama, tmp_path, windows):
    draft = random_draft(llama, lookback=9, windows=windows)
    assert "lookback" not in str(export_draft(draft, llama, "speculators", tmp_path))
    assert load_draft(tmp_path, llama).config == draft.config
    layer = json.loads((tmp_path / "config.json").read_text())["transformer_layer_config"]
    assert layer["layer_types"] == ["sliding_attention"] * len(windows)
    assert layer["sliding_window"] == 9


@pytest.mark.parametrize(
    ("layout", "windows", "note"),
    [
        ("specforge", (None,), "--speculative-draft-window-size 9"),
        ("speculators", (5, None), "will attend past this draft's lookback"),
    ],
)
def test_a_lookback_that_a_layout_cannot_hold_is_noted(llama, tmp_path, layout, windows, note):
    draft = random_draft(llama, lookback=9, windows=windows)
    assert note in " ".join(export_draft(draft, llama, layout, tmp_path))
    assert load_draft(tmp_path, llama).config == draft.config


@pytest.mark.parametrize(
    ("family", "unable"),
    [
        ("llama", []),
        ("qwen2_5_vl", []),
        ("gemma3", ["vLLM"]),
        ("gemma3_text", ["vLLM"]),
        ("idefics3", ["vLLM", "SGLang"]),
    ],
)
def test_an_export_says_first_that_its_server_cannot_use_it(zoo, tmp_path, family, unable):
    target = zoo.target(family)
    for layout, server in (("speculators", "vLLM"), ("specforge", "SGLang")):
        notes = export_draft(random_draft(target), target, layout, tmp_path / layout)
        assert notes[0].startswith(f"{server} cannot use this draft") == (server in unable)


@pytest.mark.parametrize(
    ("layout", "least"), [("speculators", "vLLM 0.25"), ("specforge", "SGLang 0.5.12")]
)
def test_an_export_names_the_release_that_its_norms_need(llama, tmp_path, layout, least):
    assert least in export_draft(random_draft(llama), llama, layout, tmp_path / "new")[0]
    plain = random_draft(llama, fc_norm=False, norm_output=False)
    assert export_draft(plain, llama, layout, tmp_path / "old") == []


@pytest.mark.parametrize(
    ("changes", "layout", "pattern"),
    [
        ({"drafter": "eagle1"}, "speculators", "takes only eagle3, .* is eagle1$"),
        ({"parallel_heads": 1}, "speculators", "parallel heads"),
        ({"windows": (None, None)}, "specforge", "several layers"),
        ({"norm_before_residual": True}, "specforge", "norm_before_residual"),
    ],
)
def test_what_a_layout_cannot_express_is_refused(llama, tmp_path, changes, layout, pattern):
    with pytest.raises(SetupError, match=pattern):
        export_draft(random_draft(llama, **changes), llama, layout, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are not at hand")
@pytest.mark.parametrize(
    ("name", "layers", "expected"),
    [
        (
            "angelslim-qwen2.5-vl-3b-eagle3-mrope",
            36,
            {"mrope_interleaved": True, "windows": (None,)},
        ),
        ("angelslim-qwen3-8b-eagle3", 36, {"aux_boundaries": (2, 18, 33), "rope_theta": 1e6}),
        ("eagle-llama3-8b-eagle1", 32, {"kind": "eagle1", "draft_vocab_size": 128256}),
        ("eagle-llama3.1-8b-eagle3", 32, {"rope_theta": 1e4, "draft_vocab_size": 32000}),
        ("eagle-llama3.1-8b-eagle3", 32, {"lookback": 2048}),
        ("specforge-qwen2-5-vl-7b-eagle3", 28, {"lookback": 8192}),
        ("specforge-gemma3-1b-eagle3", 26, {"lookback": None}),
        ("specforge-gemma3-1b-eagle3", 26, {"head_dim": 256, "windows": (None,)}),
        ("specforge-gpt-oss-20B-eagle3", 24, {"aux_boundaries": (2, 12, 22)}),
        ("specforge-llama3-8B-eagle3", 32, {"aux_boundaries": (2, 16, 29), "head_dim": 128}),
        ("specforge-qwen2-5-vl-7b-eagle3", 28, {"mrope_section": (16, 24, 24)}),
        ("specforge-qwen3-30B-A3B-eagle3.1", 48, {"fc_norm": True, "norm_output": False}),
        ("speculators-research-llama3-8b", 32, {"vocab_size": 128256, "kind": "eagle3"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_published_configs(name, layers, expected):
    path = PUBLISHED / f"{name}.json"
    settings = json.loads(path.read_text())
    vocab = settings.get("target_vocab_size", settings["vocab_size"])
    target = SimpleNamespace(
        layers=[None] * layers,
        hidden_size=settings["hidden_size"],
        vocab_size=vocab,
        max_positions=32768,
    )
    config = validated(recognise(path, settings).read(Source(settings, {}, target)), name)
    assert config.misfit(target) is None
    assert config.model_dump(include=set(expected)) == expected

"""A model or draft that cannot be used is refused in one line that names the file and field."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import TOKEN, edit_json, save_checkpoint
from tests.support.driving import random_draft
from tgi_eagle.core import shipped
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import AUTO_SPECULATE, ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft, save_draft
from tgi_eagle.engine.builder import load_engine, open_target, resolved
from tgi_eagle.loading import checkpoint
from tgi_eagle.loading.stored import open_model
from tgi_eagle.loading.target import load_stack
from tgi_eagle.verify.baseline import Baseline


@pytest.fixture
def model(zoo, tmp_path):
    return shutil.copytree(zoo.folder("idefics3"), tmp_path / "model")


@pytest.fixture
def draft(zoo, tmp_path):
    save_draft(random_draft(zoo.target("idefics3")), tmp_path / "draft")
    return tmp_path / "draft"


def assert_refused(pattern, model, **options):
    with pytest.raises(SetupError, match=pattern) as refusal:
        load_engine(ModelOptions(str(model), **options))
    assert "\n" not in str(refusal.value)


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "preprocessor_config.json"]
)
def test_a_missing_or_damaged_model_file(model, name):
    (model / name).write_text("{oops")
    assert_refused(name, model)
    (model / name).unlink()
    assert_refused(f"{name}: no such file", model)


def test_settings_that_contradict_each_other(model, tmp_path):
    edit_json(model / "generation_config.json", eos_token_id="<eos>")
    assert_refused("eos_token_id must hold token ids", model)
    edit_json(model / "config.json", image_token_id=9999)
    assert_refused("config.json: .*no token for image_token_id 9999", model)

    qwen = save_checkpoint(tmp_path / "qwen", "qwen2_5_vl", sharded=True)
    edit_json(qwen / "model.safetensors.index.json", weight_map=None)
    assert_refused("index.json: weight_map", qwen)
    text = json.loads((qwen / "config.json").read_text())["text_config"]
    text["rope_parameters"]["mrope_section"] = [1, 1, 1]
    edit_json(qwen / "config.json", text_config=text)
    assert_refused("config.json: mrope_section", qwen)


def test_a_missing_shard_of_the_weights(tmp_path):
    shard = sorted(save_checkpoint(tmp_path, "llama", sharded=True).glob("model-*"))[1]
    shard.unlink()
    assert_refused(f"{shard.name}: no such file", tmp_path)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba' has recurrent layers"),
        ({"model_type": "gpt2"}, "config.json: model_type 'gpt2' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_act": "relu"}, "config.json: the activation 'relu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"hidden_size": "wide"}, "config.json: .*hidden_size"),
        ({"num_key_value_heads": 3}, "config.json: num_attention_heads must be a multiple"),
        ({"intermediate_size": 80}, r"gate_proj.weight has shape \[76, 48\].*\[80, 48\]"),
        ({"num_hidden_layers": 5}, "model.layers.4.* is missing"),
    ],
    ids=str,
)
def test_a_config_that_we_cannot_serve(zoo, tmp_path, changes, pattern):
    model = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    edit_json(model / "config.json", **changes)
    assert_refused(pattern, model)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"dtype": "float16", "backend": "cpu"}, "--dtype float16"),
        ({"kv_cache_dtype": "fp8_e5m2", "backend": "cpu"}, "not for the cpu backend"),
        ({"kv_cache_dtype": "int4"}, "--kv-cache-dtype must be"),
        ({"backend": "tpu"}, "unknown backend 'tpu'"),
        ({"revision": "main"}, "--revision"),
        ({"max_image_edge": 64}, "takes text only"),
        ({"speculate": 3, "draft": "none"}, "need a draft"),
        ({"tree": "[[0]]"}, "need a trained draft"),
        ({"tree": "[[0], [1, 0]]"}, r"\[1, 0\] but not its parent"),
        ({"tree": "[0, 1]"}, "JSON list of paths"),
        ({"tree": "[[0]]", "speculate": 2}, "--tree has 1 nodes"),
        ({"draft_override": ["heads=2"]}, "unknown name"),
        ({"draft_override": ["lookback"]}, "expected NAME=VALUE"),
        ({"draft": "/no/such/draft", "speculate": 0}, "no such folder"),
        ({"draft": "Self"}, "did you mean --draft self"),
        ({"draft": __file__}, "is a file; give its folder"),
        ({"draft": "/no/such/draft"}, "/no/such/draft: no such folder"),
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured(zoo, options, pattern):
    assert_refused(pattern, zoo.folder("llama"), **options)


@pytest.mark.parametrize("family", ["gemma3", "gemma3_text"])
def test_gemma3_is_refused_in_float16_before_its_weights_are_read(zoo, tmp_path, family):
    shutil.copy(zoo.folder(family) / "config.json", tmp_path)
    options = ModelOptions(str(tmp_path), dtype="float16")
    with pytest.raises(SetupError, match=r"float16 is not for Gemma3.* overflow.*bfloat16"):
        load_stack(options, SimpleNamespace(is_async=True, dtype=torch.float16))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        (
            {"target_hidden_size": 64},
            "config.json: target_hidden_size is 64, but the target has 48",
        ),
        ({"vocab_size": 999}, "config.json: vocab_size is 999"),
        ({"target_layers": 30}, "config.json: target_layers is 30, but the target has 4"),
        ({"aux_boundaries": [0, 2, 5]}, "config.json: .*aux_boundaries"),
        ({"mrope_section": [1, 1, 1]}, "config.json: .*mrope_section"),
        ({"image_rows": "hidden"}, "config.json: image_rows"),
        ({"lookback": True}, "config.json: lookback"),
        ({"lookback": 2**64 - 5}, "config.json: lookback"),
        ({"colour": "red"}, "config.json: colour"),
        ({"kind": "eagle4"}, "config.json: kind must be"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "config.json: rope_scaling"),
        ({"format_version": 2}, "config.json: .*format_version is 2"),
        ({"format": None}, "config.json: this is not a drafter"),
        ({"fc_norm": False}, "model.safetensors: the tensor fc_norm.0.weight is not part"),
        ({"intermediate_size": 8}, "model.safetensors: the tensor layers.0.mlp.gate_proj.weight"),
    ],
    ids=str,
)
def test_a_draft_config_that_does_not_fit(model, draft, changes, pattern):
    edit_json(draft / "config.json", **changes)
    assert_refused(pattern, model, draft=str(draft))


def test_draft_tensors_that_do_not_fit(model, draft):
    offsets = load_file(draft / "model.safetensors")["d2t"]
    edit_tensors(draft, {"d2t": offsets + 500})
    assert_refused("d2t points outside", model, draft=str(draft))
    edit_tensors(draft, {"fc.weight": None})
    assert_refused("fc.weight is missing", model, draft=str(draft))


def test_a_saved_draft_opens_whole_and_stores_offsets(zoo, draft):
    target = zoo.target("idefics3")
    saved, loaded = random_draft(target), load_draft(draft, target)
    assert loaded.config == saved.config
    torch.testing.assert_close(loaded.tensors, saved.tensors, atol=0, rtol=0)
    assert torch.equal(loaded.token_ids, saved.token_ids)
    assert load_file(draft / "model.safetensors")["d2t"][:3].tolist() == [1, 2, 3]  # ids 1, 3, 5


@pytest.mark.parametrize(("speculate", "nodes"), [(None, AUTO_SPECULATE), (9, 9), (0, 0)])
def test_speculate_sets_the_tree_size(model, draft, speculate, nodes):
    engine = load_engine(ModelOptions(str(model), draft=str(draft), speculate=speculate))
    assert (engine.limits.speculate, engine.head.drafter is not None) == (nodes, nodes > 0)


@pytest.mark.parametrize("file_name", ["tiny-Q4_K_M.gguf", "sha256-0f3a"])
def test_a_gguf_file_is_refused_as_such(model, tmp_path, file_name):
    (tmp_path / file_name).write_bytes(b"GGUF\x03\0\0\0")
    assert_refused(f"{file_name} is GGUF, .*safetensors", tmp_path / file_name)
    assert_refused("is GGUF", model, draft=str(tmp_path / file_name))


def test_a_folder_of_gguf_is_refused_as_such(model):
    (model / "tiny.gguf").write_bytes(b"GGUF\x03\0\0\0")
    assert open_target(ModelOptions(str(model))).input_processor.takes_images
    for name in ("model.safetensors", "config.json"):
        (model / name).unlink()
        assert_refused("model holds only GGUF", model)


def test_a_repository_of_gguf_is_refused_as_such(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "snapshot_download", lambda *_, **__: tmp_path / "empty")
    monkeypatch.setattr(checkpoint, "list_repo_files", lambda *_, **__: ["README.md", "Q8/a.gguf"])
    assert_refused("someone/tiny holds only GGUF", "someone/tiny")
    assert_refused("is GGUF", "someone/tiny-GGUF:Q8_0")


@pytest.mark.parametrize(
    ("name", "encoding", "pattern"),
    [
        ("config.json", "utf-8-sig", "without a byte-order mark"),
        ("config.json", "utf-16", "not UTF-8"),
        ("tokenizer_config.json", "utf-8-sig", "without a byte-order mark"),
        ("preprocessor_config.json", "utf-8-sig", "without a byte-order mark"),
        ("chat_template.jinja", "utf-16", "not UTF-8"),
    ],
)
def test_a_file_in_an_encoding_that_transformers_cannot_read(model, name, encoding, pattern):
    (model / name).write_text((model / name).read_text(), encoding=encoding)
    assert_refused(f"/{name}: .*{pattern}", model)


def test_an_answer_ends_at_an_eos_id_from_any_file(model):
    (model / "generation_config.json").write_text('{"eos_token_id": 40, "top_k": 5}', "utf-8-sig")
    text = json.loads((model / "config.json").read_text())["text_config"]
    edit_json(
        model / "config.json", eos_token_id=[41, 128001], text_config=text | {"eos_token_id": 42}
    )
    edit_json(model / "tokenizer_config.json", eos_token="<end_of_utterance>")
    target, expected = (
        open_target(ModelOptions(str(model))),
        {40, 41, 42, TOKEN["<end_of_utterance>"]},
    )
    assert target.eos_token_ids == expected
    assert target.generation_config == {"eos_token_id": 40, "top_k": 5}
    assert set(Baseline(ModelOptions(str(model))).model.generation_config.eos_token_id) == expected


def test_a_config_that_names_no_eos_adds_none(zoo, tmp_path):
    model = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
    (model / "generation_config.json").unlink()
    config = json.loads((model / "config.json").read_text())
    del config["eos_token_id"]  # transformers' default for a Llama is 2
    (model / "config.json").write_text(json.dumps(config))
    edit_json(model / "tokenizer_config.json", eos_token="<end_of_turn>")
    target = open_target(ModelOptions(str(model)))
    assert (target.eos_token_ids, target.generation_config) == ({TOKEN["<end_of_turn>"]}, {})


@pytest.fixture
def shipped_for_tiny(zoo, tmp_path, monkeypatch):
    target = zoo.target("idefics3")
    folder = tmp_path / "models" / "tiny" / "draft"
    save_draft(random_draft(target), folder)
    edit_json(
        folder / "config.json", target_model_id="us/tiny", target_fingerprint=target.fingerprint
    )
    monkeypatch.setattr(shipped, "MODELS", tmp_path / "models")


def test_a_copy_of_a_model_finds_its_shipped_draft(model, shipped_for_tiny, caplog):
    engine = load_engine(resolved(ModelOptions(str(model), speculate=3)))
    assert (engine.draft_name, engine.head.aux_layer_ids != ()) == ("shipped:tiny", True)
    assert "lookup" not in caplog.text


def test_a_fine_tune_is_only_offered_the_shipped_draft(model, shipped_for_tiny, caplog):
    name = "model.text_model.layers.1.mlp.up_proj.weight"
    edit_tensors(model, {name: load_file(model / "model.safetensors")[name] * 1.05})
    assert load_engine(ModelOptions(str(model), speculate=3)).draft_name == "lookup"
    assert "shape of us/tiny but other weights" in caplog.text
    assert "--draft shipped:tiny" in caplog.text

    engine = load_engine(ModelOptions(str(model), speculate=3, draft="shipped:tiny"))
    assert engine.draft_name == "shipped:tiny"
    assert "trained for other weights" in caplog.text
    assert_refused("these are shipped: shipped:tiny", model, draft="shipped:huge")


@pytest.mark.parametrize(
    ("given", "speculate", "name", "advises"),
    [
        (None, 3, "lookup", True),
        (None, 0, "none", False),
        ("lookup", 3, "lookup", False),
        ("none", None, "none", False),
        ("./draft/", 3, "./draft/", False),
    ],
)
def test_the_drafts_name_and_advice_for_want_of_one(
    model, draft, monkeypatch, caplog, given, speculate, name, advises
):
    monkeypatch.chdir(draft.parent)
    options = resolved(
        ModelOptions(str(model), draft=given, speculate=speculate)
    )  # as a shard does
    assert load_engine(options).draft_name == name
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert sum("lookup is at work" in w and "tgi-eagle train" in w for w in warnings) == advises


def test_the_fingerprint_does_not_depend_on_the_dtype(tmp_path):
    model = shutil.copytree(Path(__file__).parent / "fixtures/0.1.0/model", tmp_path / "model")
    name = "model.text_model.layers.1.mlp.up_proj.weight"
    weight = load_file(model / "model.safetensors")[name].clone()
    weight[0, 0] = 3e-7  # too small for float16 to keep
    edit_tensors(model, {name: weight})
    # What release 0.1.0 stored for this model.
    by_default, under_float16 = (
        "4ef115767e43b20c5f6be1e2ab337f74",
        "9bdcaf5387f54776849f76095be4eab4",
    )
    for dtype in (None, torch.float32, torch.bfloat16, torch.float16):
        opened = open_model(str(model), dtype=dtype)
        assert opened.fingerprint == by_default
        assert opened.has_fingerprint(by_default) and opened.has_fingerprint(under_float16)
        assert not opened.has_fingerprint("0" * 32)
    assert opened.read_embeddings().dtype == torch.float16


def test_rows_of_the_head_are_read_in_blocks_in_the_order_asked(zoo, monkeypatch):
    monkeypatch.setattr("tgi_eagle.loading.stored._HEAD_ROWS_AT_ONCE", 50)
    token_ids = torch.tensor([278, 0, 50, 49, 3, 278, 120])
    expected = zoo.oracle("llama").model.lm_head.weight[token_ids]
    assert torch.equal(zoo.target("llama").read_head(token_ids).float(), expected)

"""What works for a float checkpoint works for a quantised one."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.support.adapters import save_adapter
from tests.support.checkpoints import chat_parts, edit_json, save_checkpoint
from tests.support.driving import (
    answer,
    assert_same_answer,
    make_engine,
    make_request,
    random_draft,
    token_ids,
)
from tests.support.gpu import cuda_backend
from tests.support.oracle import Oracle
from tests.support.quantized import (
    FIXTURES,
    PARTS,
    assert_matches,
    assert_matches_the_record,
    copied,
    editing_tensors,
    opened,
    save_compressed,
    scheme,
)
from tests.support.thread_ranks import thread_ranks
from tests.support.zoo import TINY_CAPTURE, TINY_TRAINING, write_prompts
from tgi_eagle.backends import joining
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core import shipped
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.drafts.checkpoint import load_draft, save_draft
from tgi_eagle.drafts.export import export_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.drafts.matching import TARGET_FINGERPRINTS
from tgi_eagle.engine.builder import open_draft, resolved
from tgi_eagle.inputs.dataset.rows import Skips
from tgi_eagle.inputs.prompt import linear_layout
from tgi_eagle.loading.quantized import with_quantized_modules
from tgi_eagle.loading.stored import open_model
from tgi_eagle.loading.target import load_stack, load_target
from tgi_eagle.train.run import Run
from tgi_eagle.train.settings import DraftShape
from tgi_eagle.train.store import Dataset
from tgi_eagle.verify.baseline import Baseline

CASES = sorted(path.name for path in FIXTURES.iterdir())


@pytest.fixture(scope="module")
def compressed(zoo, tmp_path_factory):
    """The zoo's Idefics3 with every linear layer quantised, its tower and head too."""
    per_token = {"num_bits": 8, "strategy": "token", "dynamic": True}
    schemes = [
        scheme("re:.*(q|gate|up)_proj", "lm_head", num_bits=4, group_size=16, symmetric=False),
        scheme("re:.*(down_proj|fc1)", num_bits=8, strategy="channel", activations=per_token),
        scheme("Linear", num_bits=8, strategy="channel"),
    ]
    folder = tmp_path_factory.mktemp("compressed") / "model"
    return save_compressed(zoo.folder("idefics3"), folder, "idefics3", schemes)


@pytest.fixture(scope="module")
def folders(zoo, compressed):
    own = {"compressed": compressed, "floats": zoo.folder("llama")}
    return {name: FIXTURES / name for name in CASES} | own


@pytest.mark.parametrize("source", [*CASES, "compressed"])
def test_any_part_of_a_matrix_has_the_values_of_the_whole(folders, source):
    weights = open_model(str(folders[source])).weights
    for name in ("model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj"):
        shape = weights.stored[f"{name}.weight"].shape
        whole = weights.get(f"{name}.weight", *shape)
        for part in [(slice(3, 22), slice(5, 42)), (slice(17, None), slice(32, None))]:
            assert torch.equal(weights.linear(name, *shape, part=part).dequantize(), whole[part])
            assert torch.equal(weights.get(f"{name}.weight", *shape, part=part), whole[part])


def logits_on_ranks(options, size):
    def on_rank(group):
        model, stack, _ = load_stack(options, ReferenceBackend(), group)
        tokens, builder = list(range(20, 30)), StepBuilder()
        builder.add_chain(PageTable(16, [0]), linear_layout, 0, tokens, [])
        embeddings = model.read_embeddings()[tokens].float()
        hidden = stack.run(embeddings, builder.build(), stack.create_kv_cache(16), ())[0]
        return stack.logits(hidden)

    with ThreadPoolExecutor(size) as threads:
        return next(threads.map(on_rank, thread_ranks(size)))


@pytest.mark.parametrize(
    ("source", "quantize"),
    [
        *((name, None) for name in ("awq", "gptq-mixed", "gptq-scattered", "compressed")),
        *(("floats", name) for name in ("int4", "fp8", "eetq")),
    ],
)
def test_two_and_three_ranks_agree_with_one(folders, source, quantize):
    options = ModelOptions(str(folders[source]), quantize=quantize)
    alone = logits_on_ranks(options, 1)
    for size in (2, 3):
        torch.testing.assert_close(logits_on_ranks(options, size), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("source", ["awq", "gptq-v2"])
def test_a_rank_reads_only_its_share_of_codes_and_scales(folders, source):
    model, shares = open_model(str(folders[source])), {}

    def counting(name, stored):
        def read(part):
            tensor = stored.read(part)
            shares[name] = tensor.numel() / stored.read(()).numel()
            return tensor

        return stored._replace(read=read)

    raw = model.checkpoint.weights()
    raw = replace(raw, stored={name: counting(name, each) for name, each in raw.stored.items()})
    model = replace(model, weights=with_quantized_modules(raw, model.quantization))
    load_stack(ModelOptions(), ReferenceBackend(), ProcessGroup(rank=1, size=2), model)
    own = [share for name, share in shares.items() if "_proj" in name and "g_idx" not in name]
    assert own == [0.5] * (2 * 7 * 3)


@pytest.mark.parametrize("case", CASES)
def test_the_cpu_backend_reads_what_auto_round_wrote(case):
    folder = FIXTURES / case
    assert_matches_the_record(opened(folder, "cpu", dtype="float32"), folder)
    assert_matches_the_record(opened(folder, "cpu"), folder, error=5e-3)


@pytest.mark.parametrize(
    ("source", "quantize"), [("compressed", None), ("floats", "int4"), ("floats", "fp8")]
)
def test_a_draft_for_the_float_model_is_accepted_and_changes_no_bit(zoo, folders, source, quantize):
    family, images = ("idefics3", 1) if source == "compressed" else ("llama", 0)
    target = opened(folders[source], "cpu", quantize=quantize)
    engine = make_engine(
        target, create_drafter(load_draft(zoo.trained_draft(family), target), target)
    )
    drafted = answer(engine, request := make_request(target, chat_parts(images), 32))
    assert_same_answer(drafted, answer(make_engine(target, max_prefill_tokens=7), request))
    assert engine.statistics.decoding_steps < 28


def test_dtype_rounds_neither_codes_nor_scales(compressed):
    name, shape = "model.layers.0.mlp.up_proj", (76, 48)
    exact, rounded = (open_model(str(compressed), dtype=d).weights for d in (None, torch.bfloat16))
    values = exact.get(f"{name}.weight", *shape)
    assert torch.equal(rounded.linear(name, *shape).dequantize(), values)
    assert torch.equal(rounded.get(f"{name}.weight", *shape), values.bfloat16())


def test_verifys_baseline_and_an_adapter_on_a_quantised_base(zoo, tmp_path):
    folder, oracle = FIXTURES / "gptq-mixed", Oracle(zoo.folder("llama"), "llama")
    oracle.model = Baseline(ModelOptions(str(folder))).model
    assert_matches(opened(folder), oracle)
    adapted = save_adapter(oracle, tmp_path, seed=1)
    target = opened(folder, "cpu", dtype="float32", lora_adapters=f"tuned={tmp_path}")
    sequence = answer(make_engine(target), make_request(target, PARTS, 6, adapter=1))
    expected = adapted.run(PARTS, token_ids(sequence)[:-1]).logits[-6:]
    torch.testing.assert_close(torch.stack(sequence.logits), expected, atol=5e-4, rtol=0)


def test_verifys_baseline_has_a_quantised_tower_and_head(zoo, compressed):
    oracle, target = Oracle(zoo.folder("idefics3"), "idefics3"), opened(compressed)
    oracle.model = Baseline(ModelOptions(str(compressed))).model
    assert_matches(target, oracle, chat_parts(1))
    tokens = torch.tensor([200, 3])
    assert torch.equal(target.read_head(tokens), oracle.model.lm_head.weight[tokens])


def test_a_draft_is_trained_and_exported_for_a_quantised_target(compressed, tmp_path):
    target, out = opened(compressed, "cpu"), tmp_path / "draft"
    data = Dataset.survey(write_prompts(tmp_path / "rows.jsonl", "idefics3", 8), Skips())
    settings = replace(TINY_TRAINING, epochs=1)
    run = Run(target, DraftShape(draft_vocab_size=240), settings, out, tmp_path / "work")
    run.from_data(data, replace(TINY_CAPTURE, max_new_tokens=8))
    draft = load_draft(out, target)
    assert draft.config.target_fingerprint == target.fingerprint
    export_draft(draft, target, "speculators", tmp_path / "exported")
    assert torch.equal(load_draft(tmp_path / "exported", target).token_ids, draft.token_ids)


@pytest.mark.interpreted
def test_a_gpu_pads_a_quantised_towers_mlp(tmp_path):
    shape = {"text_config": {"num_hidden_layers": 1}, "vision_config": {"intermediate_size": 20}}
    floats = save_checkpoint(tmp_path / "floats", "qwen2_5_vl", **shape)
    schemes = [
        scheme(r"re:.*blocks\.1\.mlp.*_proj", num_bits=4, strategy="channel", symmetric=False)
    ]
    folder = save_compressed(floats, tmp_path / "model", "qwen2_5_vl", schemes)
    target = load_target(ModelOptions(str(folder)), cuda_backend("cpu"))
    assert len(target.weights.quantized) == 3
    actual, expected = (
        answer(make_engine(each), make_request(each, chat_parts(1), 1)).answer[0]
        for each in (target, opened(folder))
    )
    assert (actual.id, actual.logprob) == (expected.id, pytest.approx(expected.logprob, abs=1e-4))


def test_start_up_tells_the_truth(compressed, caplog):
    caplog.set_level(logging.INFO, "tgi_eagle")
    joining._warn_once.cache_clear()
    assert opened(compressed).precision.name == "compressed-tensors-int4+int8"
    assert caplog.text.count("would round activations") == 1
    assert "dequantised" not in caplog.text and "changes answers" not in caplog.text

    caplog.clear()
    precision = opened(FIXTURES / "awq", quantize="awq").precision
    assert precision.name == "awq-int4" and 0.5 < precision.weight_bytes < 1
    assert "14 matrices in the awq format" in caplog.text and "activations" not in caplog.text
    opened(FIXTURES / "gptq-mixed")
    assert caplog.text.count("are partly floats, so they are held dequantised") == 1


def test_the_shipped_draft_is_found_by_the_embeddings(
    zoo, compressed, tmp_path, monkeypatch, caplog
):
    floats, folder = zoo.target("idefics3"), tmp_path / "models" / "tiny" / "draft"
    save_draft(random_draft(floats), folder)
    edit_json(folder / "config.json", target_model_id="us/a", target_fingerprint=floats.fingerprint)
    monkeypatch.setattr(shipped, "MODELS", tmp_path / "models")

    def warns(model):
        caplog.clear()
        open_draft(ModelOptions(draft=str(folder)), open_model(str(model)))
        return "other weights" in caplog.text

    def default_draft(model):
        return resolved(ModelOptions(str(model))).draft

    assert (default_draft(compressed), warns(compressed)) == ("lookup", False)
    (folder / TARGET_FINGERPRINTS).write_text(floats.embeddings_fingerprint + "\n")
    name = "model.text_model.embed_tokens.weight"
    with editing_tensors(halved := copied(compressed, tmp_path / "float16")) as tensors:
        tensors[name] = tensors[name].half()
    assert (default_draft(halved), warns(halved)) == (str(folder), False)
    with editing_tensors(halved) as tensors:
        tensors[name] = tensors[name] * 1.05
    assert (default_draft(halved), warns(halved)) == ("lookup", True)
    rotation = {"config_groups": {"R1": {"apply": [{"location": "weight_output"}]}}}
    assert warns(copied(compressed, tmp_path / "rotated", transform_config=rotation))

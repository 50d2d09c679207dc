"""`--draft self`: its guesses, its writes to the target's KV cache, and when it is chosen."""

import copy
import logging
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support.adapters import save_adapter
from tests.support.checkpoints import chat_parts
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    poison_blank_pages,
    token_ids,
)
from tests.support.language_drafts import recorded_logits, tokens_per_step
from tests.support.quantized import FIXTURES, opened
from tgi_eagle.backends.rounding import round_to_int4, round_to_int8
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import locate_draft
from tgi_eagle.drafts.language_model.network import Network
from tgi_eagle.drafts.language_model.self_drafter import SelfDrafter
from tgi_eagle.engine import default_draft
from tgi_eagle.engine.builder import build_engine, load_engine, open_target, resolved
from tgi_eagle.speculate.costs import PassCosts

SAMPLED = {"temperature": 0.8, "seed": 5}


def self_engine(target, speculate=5, tree=None, **limits):
    return make_engine(target, SelfDrafter(target, ModelOptions(tree=tree)), speculate, **limits)


def rounded_copy(model):
    model = copy.deepcopy(model)
    head = round_to_int8(model.lm_head.weight.data).dequantize()
    model.lm_head.weight = torch.nn.Parameter(head)  # the embeddings stay as they are, even if tied
    for module in model.get_decoder().layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = round_to_int4(module.weight.data).dequantize()
    return model


@pytest.mark.parametrize(("family", "images"), [("llama", 0), ("gemma3", 1), ("qwen3_vl", 2)])
@torch.no_grad()
def test_its_logits_are_the_rounded_models_on_the_targets_keys(zoo, monkeypatch, family, images):
    target, oracle, parts = zoo.target(family), zoo.oracle(family), chat_parts(images)
    engine = self_engine(target, 3, tree="[[0],[0,0],[0,0,0]]")
    passes = recorded_logits(monkeypatch)
    sequence = answer(engine, make_request(target, parts, 14))
    rounded, prompt = rounded_copy(oracle.model), len(sequence.prompt.tokens)

    assert len(passes) > 6
    for step, logits in passes[:9]:
        position, root = int(step.logical_positions), int(step.prefix_ends) - 1
        if position == root:
            inputs = dict(oracle.inputs(parts))
            inputs.pop("attention_mask")
            answered = torch.tensor([sequence.tokens[prompt:root]]).long()
            inputs["input_ids"] = torch.cat([inputs["input_ids"], answered], dim=1)
            for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
                inputs[name] = torch.nn.functional.pad(inputs[name], (0, root - prompt))
            past = transformers.DynamicCache(config=oracle.model.config)
            oracle.model(**inputs, past_key_values=past)
        rounded.model.rope_deltas = getattr(oracle.model.model, "rope_deltas", None)
        expected = rounded(input_ids=step.tokens[None], past_key_values=past).logits[0]
        torch.testing.assert_close(logits, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_no_bit_changes_with_pictures_prefix_hits_and_preemption(zoo, family):
    target, images = zoo.target(family), 0 if family == "llama" else 1
    requests = [
        make_request(target, chat_parts(images, seed // 2), 40, sampling=sampling)
        for seed, sampling in enumerate([{}, SAMPLED] * 2)
    ]
    tight = len(requests[0].prompt.tokens) + 110
    engine, running = self_engine(target, cache_tokens=tight), []
    for request in requests:
        running.append(add(engine, request))
        for _ in range(2):
            engine.step()
            poison_blank_pages(engine)
    finish(engine, *running)

    for sequence, request in zip(running, requests, strict=True):
        assert_same_answer(sequence, answer(make_engine(target), request))
    assert engine.statistics.preemptions and engine.statistics.reused_prompt_tokens
    assert tokens_per_step(running) > 1.7 and not engine.head.failures


def test_it_writes_no_window_page_that_was_not_mapped_for_its_tree(zoo):
    target = zoo.target("gemma3", "reference")
    engine = self_engine(target, 7, cache_tokens=256)
    requests = [make_request(target, chat_parts(0, seed), 40) for seed in range(3)]
    running = [add(engine, request) for request in requests]
    finish(engine, *running)
    assert target.decoder.layer_groups is not None and tokens_per_step(running) > 1.7
    for sequence, request in zip(running, requests, strict=True):
        assert token_ids(sequence) == token_ids(answer(make_engine(target), request))


def test_a_copy_that_fills_the_cache_with_nan_costs_only_speed(zoo):
    target = zoo.target("llama")
    engine, request = self_engine(target), make_request(target, chat_parts(0), 30)
    sequence = add(engine, request)
    for _ in range(3):
        engine.step()
    drafter = engine.head.drafter
    poisoned = replace(drafter.network, embed=lambda ids: target.decoder.embed(ids) * torch.nan)
    drafter._passes = drafter.create_passes(engine.kv_cache.target, poisoned)
    finish(engine, sequence)
    assert_same_answer(sequence, answer(make_engine(target), request))
    assert engine.head.failures == 1


def test_a_step_that_ran_out_of_memory_is_drafted_again(zoo, monkeypatch):
    target = zoo.target("llama")
    engine = self_engine(target)
    requests = [make_request(target, chat_parts(0, seed), 24) for seed in range(2)]
    expected = [answer(make_engine(target), request) for request in requests]
    running, verify = [add(engine, request) for request in requests], target.decoder.verify

    def cramped(embeddings, step, *arguments):
        if len(step.page_table) > 1 and all(sequence.answer for sequence in running):
            raise torch.OutOfMemoryError
        return verify(embeddings, step, *arguments)

    monkeypatch.setattr(target.decoder, "verify", cramped)
    finish(engine, *running)
    for sequence, plain in zip(running, expected, strict=True):
        assert_same_answer(sequence, plain)


def test_it_drafts_with_each_requests_adapter(zoo, tmp_path, monkeypatch):
    save_adapter(zoo.oracle("llama"), tmp_path, seed=1)
    options = ModelOptions(str(zoo.folder("llama")), lora_adapters=f"a={tmp_path}")
    target = open_target(options)
    engine = make_engine(target, SelfDrafter(target, options), 5)
    request = make_request(target, chat_parts(0), 60, adapter=1)
    adapted = answer(engine, request)
    assert_same_answer(adapted, answer(make_engine(target), request))
    monkeypatch.setattr(SelfDrafter, "_adapter", lambda self, sequence: 0)
    assert tokens_per_step([adapted]) > 1.2 * tokens_per_step([answer(engine, request)])


def test_it_is_served_by_name_and_takes_no_memory_for_a_token(zoo):
    engine = load_engine(ModelOptions(str(zoo.folder("llama")), draft="self"))
    request = make_request(engine.target, chat_parts(0))
    assert_same_answer(answer(engine, request), answer(make_engine(engine.target), request))
    assert engine.draft_name == "self" and engine.head.drafter.costs.share() > 0
    assert engine.kv_cache.slot_bytes == engine.target.decoder.slot_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "has 4 bits already"),
        ({"num_shard": 2}, "needs --num-shard 1"),
        ({"draft_override": ["lookback=8"]}, "applies to EAGLE and block drafts"),
    ],
)
def test_what_it_cannot_honour_is_refused(zoo, options, message):
    with pytest.raises(SetupError, match=message):
        load_engine(ModelOptions(str(zoo.folder("llama")), draft="self", **options))


def test_an_8_bit_checkpoint_is_rounded_again_and_a_4_bit_one_refused():
    target = opened(FIXTURES / "gptq-8-bits", "cpu")
    request = make_request(target, chat_parts(0), 30)
    sequence = answer(self_engine(target), request)
    assert_same_answer(sequence, answer(make_engine(target), request))
    assert tokens_per_step([sequence]) > 1.5
    with pytest.raises(SetupError, match="has 4 bits already"):
        self_engine(opened(FIXTURES / "awq", "cpu"))


def test_export_and_init_say_that_it_has_no_files():
    with pytest.raises(SetupError, match="self is a value for --draft"):
        locate_draft("self")


@pytest.mark.parametrize(
    ("share", "changes", "free_bytes", "chosen", "said"),
    [
        (0.35, {}, 1 << 30, "self", "Chose --draft self: it takes"),
        (0.9, {}, 1 << 30, "lookup", "its pass takes 9.0 ms, against the model's 10.0 ms"),
        (None, {}, 1 << 16, "lookup", "would leave too little memory"),
        (None, {"speculate": 3}, 1 << 30, "lookup", "a fixed --speculate"),
        (None, {"quantize": "int8"}, 1 << 30, "lookup", "quantised already"),
    ],
)
def test_it_is_the_default_where_it_pays(
    zoo, monkeypatch, caplog, share, changes, free_bytes, chosen, said
):
    def measured(target, drafter):
        assert share is not None, "the copy was made for nothing"
        return PassCosts({1: 0.01 * share, 16: 0.02}, {1: 0.01, 16: 0.02})

    monkeypatch.setattr(default_draft, "measure_passes", measured)
    monkeypatch.setattr(default_draft, "_LEAST_CPU_PARAMETERS", 0)
    monkeypatch.setattr("tgi_eagle.core.memory._container_headroom", lambda: free_bytes)
    with caplog.at_level(logging.INFO, "tgi_eagle"):
        engine = load_engine(ModelOptions(str(zoo.folder("llama")), **changes))
    assert engine.draft_name == chosen
    assert said in caplog.text and "--learn DIR" in caplog.text


def test_a_default_copy_that_fails_leaves_lookup(zoo, monkeypatch, caplog):
    def broken(target, drafter):
        raise RuntimeError("a kernel did not compile")

    monkeypatch.setattr(default_draft, "measure_passes", broken)
    monkeypatch.setattr(default_draft, "_LEAST_CPU_PARAMETERS", 0)
    assert load_engine(ModelOptions(str(zoo.folder("llama")))).draft_name == "lookup"
    assert "did not compile" in caplog.text


def test_the_default_leaves_room_for_the_cache_that_was_asked_for(zoo, monkeypatch, caplog):
    monkeypatch.setattr(default_draft, "_LEAST_CPU_PARAMETERS", 0)
    options = ModelOptions(max_batch_total_tokens=10**12)
    assert default_draft.choose_default_drafter(options, zoo.target("llama")) is None
    assert "too little memory" in caplog.text


def test_a_tiny_model_gets_lookup_with_no_copy_made(zoo, monkeypatch, caplog):
    monkeypatch.setattr(Network, "__init__", None)
    options = resolved(ModelOptions(str(zoo.folder("llama"))))
    assert build_engine(options, zoo.target("llama"), None).draft_name == "lookup"
    assert "too small to gain" in caplog.text

"""`--draft` naming a smaller model with the target's tokenizer."""

import json
import shutil

import pytest
import torch

from tests.support.checkpoints import TOKEN, chat_parts, save_checkpoint
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    poison_blank_pages,
)
from tests.support.language_drafts import recorded_logits, tokens_per_step
from tests.support.oracle import Oracle
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import locate_draft
from tgi_eagle.drafts.language_model.small_model import SmallModelDrafter
from tgi_eagle.engine.builder import load_engine


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """As shallow as an EAGLE draft, and with a padded vocabulary."""
    folder = tmp_path_factory.mktemp("small")
    return save_checkpoint(folder, "llama", num_hidden_layers=2, vocab_size=len(TOKEN) + 9)


@torch.no_grad()
def test_its_logits_are_those_of_transformers_also_after_a_prefix_hit(zoo, small, monkeypatch):
    model, tree = str(zoo.folder("idefics3")), "[[0],[0,0],[0,0,0]]"
    engine = load_engine(ModelOptions(model, draft=str(small), dtype="float32", tree=tree))
    request, oracle = make_request(engine.target, chat_parts(1), 8), Oracle(small, "llama")
    answer(engine, request)
    passes = recorded_logits(monkeypatch)
    sequence = answer(engine, request)

    assert sequence.reused_prompt_tokens and len(passes) > 9 and engine.draft_name == str(small)
    for step, logits in passes:
        if step.chains:
            tokens = sequence.tokens[: int(step.logical_positions[-1]) + 1]
        else:
            tokens += step.tokens.tolist()
        expected = oracle.model(torch.tensor([tokens])).logits[0, -1:, : len(TOKEN)]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("family", "images", "floor"), [("llama", 0, 3.5), ("qwen2_5_vl", 1, 1)])
def test_no_bit_changes_with_pictures_prefix_hits_and_preemption(zoo, family, images, floor):
    """The draft is the text model itself, so for that one it is nearly always right."""
    target = zoo.target(family)
    samplings = [{}, {"temperature": 0.8, "seed": 5}] * 2
    requests = [
        make_request(target, chat_parts(images, seed // 2), 40, sampling=sampling)
        for seed, sampling in enumerate(samplings)
    ]
    drafter = SmallModelDrafter(zoo.folder("llama"), target, ModelOptions(tree=_chain(4)))
    tight = len(requests[0].prompt.tokens) + 60
    engine, running = make_engine(target, drafter, 4, tight, max_prefill_tokens=24), []
    for request in requests:
        running.append(add(engine, request))
        for _ in range(3):
            engine.step()
            poison_blank_pages(engine, drafter._passes._cache)
    finish(engine, *running)

    for sequence, request in zip(running, requests, strict=True):
        assert_same_answer(sequence, answer(make_engine(target), request))
    assert engine.statistics.preemptions and engine.statistics.reused_prompt_tokens
    assert tokens_per_step(running) >= floor and not engine.head.failures


def _chain(nodes):
    return json.dumps([[0] * depth for depth in range(1, nodes + 1)])


def test_another_tokenizer_is_refused(zoo, small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "other")
    settings = json.loads((folder / "tokenizer.json").read_text())
    settings["model"]["vocab"] |= {"a": TOKEN["b"], "b": TOKEN["a"]}
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    with pytest.raises(SetupError, match=f"another tokenizer.*'a', is number {TOKEN['b']} there"):
        load_engine(ModelOptions(str(zoo.folder("llama")), draft=str(folder)))


def test_what_needs_a_trained_draft_refuses_it(zoo, small):
    with pytest.raises(SetupError, match="is a whole language model"):
        locate_draft(str(small))
    options = {"draft": str(small), "draft_override": ["lookback=8"]}
    with pytest.raises(SetupError, match="applies to EAGLE and block drafts"):
        load_engine(ModelOptions(str(zoo.folder("llama")), **options))

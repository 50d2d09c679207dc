"""What a shard keeps of its traffic is what transformers computes, and no more than it needs."""

import itertools
import threading
from dataclasses import replace

import pytest
import torch

from tests.support.adapters import save_adapter
from tests.support.checkpoints import chat_parts, picture
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    random_draft,
)
from tests.support.scripted import ScriptedDrafter
from tests.support.traffic import Shard, assert_is_oracles
from tests.support.video_chats import frame_list
from tests.support.video_oracle import VideoOracle
from tests.support.zoo import TINY_TRAINING
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.builder import open_target
from tgi_eagle.engine.grammar import GrammarCompiler
from tgi_eagle.learn import recorder as recorder_module
from tgi_eagle.learn import recorder_writer
from tgi_eagle.learn.state_cache import StateCache
from tgi_eagle.learn.traffic import LOOKBACK, MAX_ANSWER_TOKENS
from tgi_eagle.train.run import Run
from tgi_eagle.train.settings import DraftShape

SYSTEM = "You read invoices, and answer with their totals. "


@pytest.fixture
def shard(tmp_path):
    opened = []

    def open_shard(target, *arguments, **options):
        opened.append(Shard(tmp_path / str(len(opened)), target, *arguments, **options))
        return opened[-1]

    yield open_shard
    for each in opened:
        each.close()


@pytest.fixture(scope="module")
def llama(zoo):
    """With a context of several windows."""
    return open_target(ModelOptions(str(zoo.folder_for_tgi("llama")), dtype="bfloat16"))


def text_of(target, tokens):
    """It has about that many."""
    return SYSTEM * (tokens // len(target.tokenizer.encode(SYSTEM)) + 1)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_a_sample_is_what_transformers_computes_and_no_answer_changes(zoo, shard, family):
    target, parts = zoo.target(family), chat_parts(0 if family == "llama" else 2)
    request = make_request(target, parts, 40)
    plain = answer(make_engine(target), request)
    drafter = ScriptedDrafter([plain], itertools.cycle([0, 3, 1, 5]))
    served = shard(target, drafter, max_prefill_tokens=21)
    sequence = answer(served.engine, request)
    assert_same_answer(sequence, plain)
    assert sequence.stats.accepted > 20
    (sample,) = served.samples()
    assert_is_oracles(sample, zoo.oracle(family), parts, sequence)
    assert served.store.counts[:2] == (1, 39)
    # With DeepStack's columns too, the target computes the same again from the sample alone.
    prompt = sample.as_prompt(target, sample.question_length)
    assert (
        answer(make_engine(target), replace(request, prompt=prompt, max_new_tokens=1)).tokens
        == (plain.tokens[: len(prompt.tokens) + 1])
    )


def test_a_video_an_adapter_and_a_grammar(zoo, shard, tmp_path):
    folder = zoo.folder("qwen2_5_vl")
    oracle = VideoOracle(folder, "qwen2_5_vl")
    adapted = save_adapter(oracle, tmp_path / "lora", seed=0)
    options = ModelOptions(str(folder), dtype="bfloat16", lora_adapters=f"a={tmp_path / 'lora'}")
    served, parts = shard(open_target(options)), [frame_list(4), "What happens?"]
    grammar = GrammarCompiler(served.engine.target).compile("regex", "[0-9]{40}")
    sequences = [served.ask(parts, 20, adapter=1, grammar=grammar), served.ask(parts, 20)]
    assert sequences[0].text.isdigit()
    samples = served.samples()
    for sample, model, sequence in zip(samples, (adapted, oracle), sequences, strict=True):
        assert_is_oracles(sample, model, parts, sequence)
    assert samples[0].subject == samples[1].subject


def test_train_learns_from_the_store(zoo, shard, tmp_path):
    target = zoo.target("qwen2_5_vl")
    served = shard(target)
    # Each window begins inside its prompt.
    chats = [[text_of(target, LOOKBACK), *chat_parts(seed % 2, seed)] for seed in range(40)]
    served.engine.generate(make_request(target, parts, 24) for parts in chats)
    assert [len(sample.tokens) for sample in served.samples()] == [LOOKBACK + 23] * 40
    shape = DraftShape(draft_vocab_size=240, image_rows="vision", lookback=LOOKBACK)
    out, settings = tmp_path / "draft", replace(TINY_TRAINING, epochs=6, batch_tokens=128)
    Run(target, shape, settings, out, out / "work").from_features(served.store.folder)
    engine = make_engine(target, create_drafter(load_draft(out, target), target), speculate=7)
    stats = answer(engine, make_request(target, [chats[0][0], *chat_parts(1, seed=99)])).stats
    assert stats.accepted > 0.3 * stats.steps


def test_a_long_answer_is_cut_into_samples_that_overlap(zoo, shard, llama):
    parts, served = [text_of(llama, LOOKBACK + 20)], shard(llama, max_prefill_tokens=100)
    sequence = add(served.engine, make_request(llama, parts, MAX_ANSWER_TOKENS + 30))
    while not sequence.finish_reason:
        for recording in served.recorder._recordings.values():
            window = recording.window
            held = sum(rows.untyped_storage().nbytes() for rows in window.pages + window._tail)
            assert held <= recording.reserved_bytes
        served.engine.step()
    first, second = served.samples()
    cut = len(sequence.prompt.tokens) + MAX_ANSWER_TOKENS
    oracle = zoo.oracle("llama")
    assert_is_oracles(first, oracle, parts, sequence, range(cut - MAX_ANSWER_TOKENS, cut))
    assert_is_oracles(second, oracle, parts, sequence, range(cut, cut + 29))
    assert first.subject == second.subject
    assert served.store.counts[:2] == (1, MAX_ANSWER_TOKENS + 29)


def test_a_shared_system_prompt_fills_the_window_from_the_cache(zoo, shard, llama):
    served, system = shard(llama), text_of(llama, LOOKBACK + 40)
    # The first question is so long that its own window has none of the system prompt.
    chats = [[system, "First: " + text_of(llama, LOOKBACK)], [system, "Two?"], [system, "Three?"]]
    sequences = [served.ask(parts, 8) for parts in chats]
    assert all(each.reused_prompt_tokens > LOOKBACK for each in sequences[1:])
    samples = served.samples()
    for sample, parts, sequence in zip(samples, chats, sequences, strict=True):
        assert_is_oracles(sample, zoo.oracle("llama"), parts, sequence)
    assert len({sample.subject for sample in samples}) == 3


def test_a_request_that_opts_out_leaves_nothing_and_a_miss_keeps_what_ran(zoo, shard, llama):
    served, system = shard(llama), text_of(llama, 100)
    served.ask([system, "A secret"], store=False)
    assert served.samples() == [] and served.store.counts == (0, 0, 0, 0)
    assert not served.recorder._recordings and not len(served.recorder._cache)

    parts = [system, "Another question"]
    sequence = served.ask(parts)
    computed = len(sequence.prompt.tokens) - sequence.reused_prompt_tokens - 1
    assert computed < 50
    assert_is_oracles(*served.samples(), zoo.oracle("llama"), parts, sequence, before=computed)


def test_a_chats_next_turn_finds_the_last_answers_states(shard, llama):
    warm, cold = shard(llama), shard(llama, prefix_caching=False)
    first = warm.ask(["Hello"], 70)
    request = replace(first.request, prompt=replace(first.prompt, tokens=[*first.tokens, 40]))
    assert answer(warm.engine, request).reused_prompt_tokens > 60
    answer(cold.engine, request)
    ours, theirs = warm.samples()[1], cold.samples()[0]
    assert torch.equal(ours.aux, theirs.aux) and torch.equal(ours.final, theirs.final)


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_choices_that_run_together_and_are_preempted(zoo, shard, llama, prefix_caching):
    drafter, parts = create_drafter(random_draft(llama), llama), [text_of(llama, 40)]
    limits = {"cache_tokens": 256, "max_prefill_tokens": 24, "prefix_caching": prefix_caching}
    served = shard(llama, drafter, speculate=3, **limits)
    requests = [
        make_request(llama, parts, 70, sampling={"do_sample": True, "seed": n}) for n in range(4)
    ]
    sequences = [add(served.engine, request) for request in requests]
    finish(served.engine, *sequences)
    assert served.engine.statistics.preemptions
    samples = {tuple(sample.tokens.tolist()): sample for sample in served.samples()}
    for sequence in sequences:
        sample = samples[tuple(sequence.tokens[:-1])]
        assert_is_oracles(sample, zoo.oracle("llama"), parts, sequence)
    assert len({sample.subject for sample in samples.values()}) == 1
    assert not served.recorder._recordings and not served.recorder._reserved_bytes


def test_a_picture_is_the_subject_and_may_lie_in_a_hit(zoo, shard):
    target, oracle = zoo.target("qwen2_5_vl"), zoo.oracle("qwen2_5_vl")
    served, shared = shard(target), [picture(1), "Look closely at this picture. " * 2]
    chats = [[*shared, "What is it?"], [*shared, "Who made it?"], [picture(2), *shared[1:]]]
    sequences = [served.ask(parts, 8) for parts in chats]
    target.input_processor.image_cache.clear()
    unencoded = served.ask(parts := [*shared, "Why?"], 8)
    *samples, cut = served.samples()
    for sample, chat, sequence in zip(samples, chats, sequences, strict=True):
        assert_is_oracles(sample, oracle, chat, sequence)
    assert samples[0].subject == samples[1].subject == cut.subject != samples[2].subject

    # The hit spared it the tower, so it has no embeddings, and begins after the picture.
    (placed,) = unencoded.prompt.images
    assert placed.image.tiles
    after_image = len(unencoded.prompt.tokens) - placed.positions[-1] - 1
    assert_is_oracles(cut, oracle, parts, unencoded, before=after_image)


def test_the_same_answer_is_stored_once_and_a_probe_never(shard, llama):
    served = shard(llama)
    for _ in range(3):
        served.ask(["Are you well?"])
    served.ask(["liveness"], 1)
    served.ask(["a warm-up"], 4)
    assert len(served.samples()) == 1 and served.store.counts.dropped_answers == 0


def test_an_aborted_answer_is_kept_and_a_failed_one_is_not(zoo, shard, llama):
    served = shard(llama)
    aborted, failed = (add(served.engine, make_request(llama, [p], 99)) for p in ("Go", "Fail"))
    for _ in range(20):
        served.engine.step()
    waiting = add(served.engine, make_request(llama, ["Never run"]))
    failed.fail("it went wrong")
    for sequence in (aborted, failed, waiting):
        served.engine.abort(sequence.id)
    assert_is_oracles(*served.samples(), zoo.oracle("llama"), ["Go"], aborted)
    assert not served.recorder._recordings and served.store.counts.dropped_answers == 0


def test_states_that_are_not_finite_are_dropped(shard, llama):
    served = shard(llama)
    sequence = add(served.engine, make_request(llama, ["Hello"], 40))
    for _ in range(20):
        served.engine.step()
    with torch.inference_mode():
        served.recorder._recordings[sequence].window.pages[0][3, 5] = -torch.inf
    finish(served.engine, sequence)
    assert served.samples() == [] and served.store.counts.dropped_answers == 1


def test_streams_beyond_the_memory_bound_are_dropped(shard, llama, monkeypatch):
    monkeypatch.setattr(recorder_module, "RECORDING_BYTES", 1)  # one always has room
    served = shard(llama)
    finish(served.engine, *(add(served.engine, make_request(llama, [p], 8)) for p in "abc"))
    served.ask(["d"], 8)
    assert len(served.samples()) == 2 and served.store.counts.dropped_answers == 2


def test_a_stuck_disk_drops_answers_and_stops_no_step(shard, llama, monkeypatch):
    monkeypatch.setattr(recorder_writer, "QUEUE_BYTES", 1)
    served, disk = shard(llama), threading.Event()
    write = served.store.add
    monkeypatch.setattr(served.store, "add", lambda *given: disk.wait(60) and write(*given))
    for text in "abc":
        served.ask([text], 8)
    assert served.store.counts == (0, 0, 0, 2)
    disk.set()
    assert len(served.samples()) == 1
    served.ask(["d"], 8)
    assert len(served.samples()) == 2


def test_writes_are_held_to_a_rate(shard, llama, monkeypatch):
    served = shard(llama)
    monkeypatch.setattr(recorder_writer, "BYTES_PER_SECOND", 1e-3)
    for text in "ab":
        served.ask([text], 8)
        assert len(served.samples()) == 1
    assert served.store.counts.dropped_answers == 1


def test_a_fault_in_the_writer_costs_one_answer_and_one_line(shard, llama, monkeypatch, caplog):
    served = shard(llama)
    with monkeypatch.context() as patch:
        patch.setattr(served.store, "add", lambda *_: 1 / 0)
        for text in "ab":
            served.ask([text], 8)
        assert served.samples() == []
    served.ask(["c"], 8)
    assert len(served.samples()) == 1 and served.store.counts.dropped_answers == 2
    assert caplog.messages == ["An answer could not be stored"]


def test_pages_that_had_a_hit_outlast_a_flood():
    cache, page = StateCache(capacity_pages=8), torch.zeros(1)
    system = [b"s1", b"s2", b"s3"]
    for page_hash in system:
        cache.put(page_hash, page)
    assert len(cache.last_pages([b"missing", *system])) == 3
    for number in range(100):
        cache.put(bytes([number]), page)
    assert len(cache) == 8 and len(cache.last_pages(system)) == 3
    assert cache.last_pages([*system, bytes([0])]) == []

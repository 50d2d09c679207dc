"""Sliding window layers keep only their window, and no answer shows it."""

import random
from dataclasses import replace
from itertools import cycle
from unittest import mock

import pytest
import torch

from tests.support import checkpoints
from tests.support.checkpoints import picture, save_checkpoint
from tests.support.driving import (
    add,
    answer,
    finish,
    make_engine,
    make_request,
    poison_blank_pages,
    token_ids,
)
from tests.support.gpu import PLACES, cuda_backend
from tests.support.oracle import Oracle
from tests.support.scripted import ScriptedDrafter
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.kv_cache import KVCacheShape
from tgi_eagle.core.layer_groups import LayerGroups
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.core.windowed_cache import WindowedKVCache
from tgi_eagle.core.windowed_pages import WindowedPagePool
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.request import Request
from tgi_eagle.inputs.prompt import Prompt, linear_layout
from tgi_eagle.loading.target import load_target

WINDOW = 20
KINDS = ["sliding_attention", "sliding_attention", "full_attention"] * 2 + ["sliding_attention"]


def gemma3_groups(layers, window=1024):
    return LayerGroups.of([None if layer % 6 == 5 else window for layer in range(layers)], 16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Gemma3 whose groups are mixed, whole and short, with a window of more than a page."""
    changes = {"num_hidden_layers": 7, "layer_types": KINDS, "sliding_window": WINDOW}
    with mock.patch.dict(checkpoints._GEMMA3_DECODER, changes):
        return save_checkpoint(tmp_path_factory.mktemp("windows"), "gemma3")


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder, "gemma3")


@pytest.fixture(scope="module")
def target(folder):
    return load_target(ModelOptions(str(folder)), ReferenceBackend())


def windowed_engine(target, drafter=None, **limits):
    engine = make_engine(target, drafter, layer_groups=target.decoder.layer_groups, **limits)
    engine.kv_cache.target.entries.fill_(torch.nan)
    return engine


def assert_as_transformers(oracle, parts, sequence, earlier=()):
    """`earlier` are the tokens that its prompt has after the turn of `parts`."""
    tokens = token_ids(sequence)
    expected = oracle.run(parts, [*earlier, *tokens[:-1]]).logits[-len(tokens) :]
    torch.testing.assert_close(torch.stack(sequence.logits), expected, atol=2e-3, rtol=0)


def continued(request, tokens, max_new_tokens):
    prompt = replace(request.prompt, tokens=[*request.prompt.tokens, *tokens])
    return replace(request, prompt=prompt, max_new_tokens=max_new_tokens)


def words(length, seed=0):
    return "".join(random.Random(seed).choices("abcdfgjklm", k=length))


def held_pages(engine):
    pool = engine.kv_cache.pool
    return pool._pages - pool.free_pages


@pytest.mark.parametrize(
    ("layers", "count", "size"), [(26, 6, 5), (34, 6, 6), (48, 6, 8), (62, 6, 11)]
)
def test_gemma3s_full_layers_all_fall_in_the_first_group(layers, count, size):
    groups = gemma3_groups(layers)
    assert (groups.count, groups.size, groups.window) == (count, size, 1024)
    assert sorted(layer for group in groups.layers for layer in group) == list(range(layers))
    assert set(range(5, layers, 6)) <= set(groups.layers[0])


def test_a_model_with_few_windows_or_none_has_a_plain_cache(zoo):
    assert LayerGroups.of([None, None, None, 64], 16) is None
    for plain in (zoo.target("llama", "reference"), zoo.target("gemma3", "cpu")):
        assert not isinstance(make_engine(plain).kv_cache.target, WindowedKVCache)


def test_the_whole_context_of_gemma3_27b_fits_in_16_gb():
    groups, context, chunk = gemma3_groups(62), 131_072, 4096
    token_bytes = groups.count * (groups.size + 1) * 8192  # with a draft of one layer
    limits = Limits(16 * 10**9 // token_bytes, context, 0, chunk, layer_groups=groups)
    assert limits.longest == context

    pool, table = WindowedPagePool(limits.cache_tokens // 16, groups, mock.Mock()), PageTable(16)
    for start in range(0, context, chunk):
        assert pool.grow(table, context, written=start + chunk)
        pool.slide(table, start + chunk)
    assert (len(table.pages), len(table.window)) == (8192, 64)
    pool.check_integrity([table])


def test_a_long_sequence_holds_its_window_and_fits_where_all_its_layers_would_not(target, oracle):
    assert target.decoder.layer_groups.layers == ((2, 5, 0), (1, 3, 4), (6,))
    engine = windowed_engine(target, cache_tokens=384, max_prefill_tokens=24)
    assert engine.limits.longest == 512
    parts = [words(200), picture(1), words(195, 1)]
    request = make_request(target, parts)
    length = len(request.prompt.tokens)
    sequence, windows = add(engine, replace(request, max_new_tokens=512 - length)), []
    while engine.has_work:
        if sequence.is_decoding:
            windows.append(len(sequence.table.window))
            assert held_pages(engine) == len(sequence.table.pages) + 2 * windows[-1]
        engine.step()
        poison_blank_pages(engine)
    assert set(windows) == {2, 3} and len(windows) > 60
    assert_as_transformers(oracle, parts, sequence)


@pytest.mark.parametrize("budget", [1, 37, 256])
@pytest.mark.parametrize("span", [0, 300])
def test_the_longest_request_that_passes_the_limits_has_room_at_every_step(budget, span):
    groups = gemma3_groups(12, window=50)
    limits = Limits(800, 10**6, max_prefill_tokens=budget, layer_groups=groups)

    def passes(length):
        prompt = Prompt([0] * (length - 1), bidirectional=[range(budget - 1, budget - 1 + span)])
        try:
            limits.check(Request(prompt, 1))
        except RequestError as error:
            assert f"the limit of {length - 1} total" in str(error) or length % 16 != 1
            return False
        return True

    longest = next(length for length in range(800, 5000, 16) if not passes(length + 1))
    assert longest > 1000
    pool, table = WindowedPagePool(50, groups, lambda *_: None), PageTable(16)
    for start in range(longest - 1):  # wherever a chunk may begin
        pool.slide(table, start)
        assert pool.grow(table, longest, written=min(start + budget + span, longest))


@pytest.mark.parametrize("padding", [0, 7, 12])
def test_a_chats_next_turn_hits_while_its_window_is_there(target, oracle, padding):
    engine, parts = (
        windowed_engine(target, max_prefill_tokens=32),
        [words(40 + padding), picture(2)],
    )
    request = make_request(target, parts, 30)
    first = answer(engine, request)
    poison_blank_pages(engine)
    turn = [*token_ids(first), 40, 41]
    second = answer(engine, continued(request, turn, 3))
    assert second.reused_prompt_tokens == (len(first.tokens) - 2) // 16 * 16 - 1
    assert_as_transformers(oracle, parts, second, turn)


def test_a_prefix_that_has_lost_its_window_is_computed_once_more_and_then_hits(target, oracle):
    engine, shared = windowed_engine(target, cache_tokens=160, max_prefill_tokens=16), words(64)
    answer(engine, make_request(target, [shared, words(70, 1)], 1))
    answer(engine, make_request(target, [words(50, 2)], 1))  # which takes the oldest idle pages
    requests = [make_request(target, [shared, last], 2) for last in "xy"]
    again = add(engine, requests[0])
    hashes = engine.kv_cache.reusable_hashes(again)
    assert len(hashes) == 4 and all(map(engine.kv_cache.pool.is_published, hashes))
    finish(engine, again)
    later = answer(engine, requests[1])
    assert (again.reused_prompt_tokens, later.reused_prompt_tokens) == (0, 63)
    assert_as_transformers(oracle, [shared, "x"], again)
    assert_as_transformers(oracle, [shared, "y"], later)


@pytest.mark.parametrize(("seed", "budget"), [(0, 11), (1, 48)])
def test_trees_choices_and_shared_prefixes_under_pressure(target, oracle, seed, budget):
    rng, shared = random.Random(seed), [words(30), picture(3)]
    turns = [[*shared, words(10, 1)], [*shared, words(45, 2)], [words(5, 3)], [words(70, 4)]]
    requests = [make_request(target, parts, 45) for parts in turns]
    plain = [add(engine := windowed_engine(target), requests[0])]
    plain += [add(engine, request) for request in requests[1:]]
    finish(engine, *plain)

    drafter = ScriptedDrafter(plain, cycle([5, 0, 9, 2, 3]))
    limits = {"cache_tokens": 160, "max_prefill_tokens": budget}
    engine = windowed_engine(target, drafter, speculate=20, **limits)
    waiting, running = [0, 0, 1, 2, 3, 1], []
    while waiting or engine.has_work:
        if waiting and rng.random() < 0.6:
            running.append((turns[waiting[0]], add(engine, requests[waiting.pop(0)])))
        engine.step()
        engine.kv_cache.check_integrity(engine.sequences.values())
        if rng.random() < 0.5:  # otherwise the moves wait, while their pages change hands
            poison_blank_pages(engine)
    for parts, sequence in running:
        assert_as_transformers(oracle, parts, sequence)
    assert engine.statistics.preemptions > 0 < engine.statistics.reused_prompt_tokens
    assert sum(sequence.stats.accepted for _, sequence in running) > 100
    assert engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity == 160


@pytest.mark.parametrize("place", PLACES)
def test_the_cuda_backend_reads_nothing_that_has_left_the_window(folder, oracle, place):
    backend = cuda_backend(place, torch.bfloat16 if place == "gpu" else None)
    backend.flash_rows = 20
    target, parts = load_target(ModelOptions(str(folder)), backend), [words(58)]
    engine = windowed_engine(target, max_prefill_tokens=56, prefix_caching=False)
    sequence = add(engine, make_request(target, parts, 2))
    engine.step()
    cache, left = engine.kv_cache.target, sequence.table.pages[: sequence.table.window.start]
    assert len(left) == 2
    for page in cache._map[1:, left].flatten().tolist():
        cache.entries[:, :, :, 16 * page : 16 * page + 16] = torch.nan
    finish(engine, sequence)
    tokens = token_ids(sequence)
    expected = oracle.run(parts, tokens[:-1]).logits[-2:]
    logprobs = expected.log_softmax(1)[range(2), tokens].tolist()
    tolerance = 0.5 if place == "gpu" else 2e-3
    assert [token.logprob for token in sequence.answer] == pytest.approx(logprobs, abs=tolerance)


def test_edits_move_by_the_old_map_and_their_padding_changes_nothing():
    groups = LayerGroups.of([None, 8, 8], 16)
    cache = WindowedKVCache(groups, KVCacheShape(3, 1, 1), 96, scales=[(1, 2), (3, 4), (5, 6)])
    cache.entries.copy_(torch.arange(97.0)[:, None])
    expected = cache.entries.clone()

    def apply_edits():
        assert cache.has_edits and cache.edits_fit(2)
        edits = cache.take_edits(2)
        assert [each.shape for each in edits] == [each.shape for each in cache.take_edits(2)]
        cache.apply_edits([torch.from_numpy(each) for each in edits])

    cache.queue_mapping(1, [2, 3])
    apply_edits()
    cache.queue_moves([(19, 17)])
    cache.queue_mapping(1, [0, 0])
    cache.queue_mapping(1, [5, 4])
    apply_edits()
    expected[:, :, :, [17, 33, 49]] += 2
    assert torch.equal(cache.entries, expected)

    builder = StepBuilder()
    builder.add_chain(PageTable(16, [1]), linear_layout, 3, [0, 0])
    step = replace(builder.build(), slots=torch.tensor([19, cache.spare_slot]))
    assert [
        (own.slots.tolist(), own.page_table.tolist(), view.scales)
        for own, view in cache.by_group(step)
    ] == [([19, 96], [[1]], [(1, 2)]), ([83, 96], [[5]], [(3, 4)]), ([67, 96], [[4]], [(5, 6)])]


@pytest.mark.parametrize("sequences", [1, 7, 128])
def test_the_mappings_of_the_largest_trees_fit_a_step_of_their_roots_alone(sequences):
    groups = gemma3_groups(62)
    cache = WindowedKVCache(groups, KVCacheShape(62, 1, 1), 16 * 6 * 5 * sequences)
    pool = WindowedPagePool(5 * sequences, groups, cache.queue_mapping)
    tables = [PageTable(16) for _ in range(sequences)]
    assert all(pool.grow(table, 16, written=16) for table in tables)
    cache.take_edits()
    assert all(pool.grow(table, 80, written=80) for table in tables)
    assert cache.edits_fit(sequences)
    assert cache.take_edits(sequences)[1].shape == (6, 4 * sequences)

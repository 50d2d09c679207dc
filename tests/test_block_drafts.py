"""DFlash, DSpark and P-EAGLE in an engine: they change no bit, and their guesses are accepted."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import cycle, permutations
from types import SimpleNamespace

import pytest
import torch

from tests.support.checkpoints import chat_parts, picture
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    poison_blank_pages,
    random_draft,
)
from tests.support.video_chats import frame_list
from tests.test_draft_swaps import poisoned_caches  # noqa: F401
from tests.test_replay import calls  # noqa: F401
from tests.test_speculation import SAMPLINGS
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.request import Request
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.speculate.costs import StepCosts
from tgi_eagle.speculate.planner import TreePlanner
from tgi_eagle.speculate.tree_search import parse_paths

pytestmark = pytest.mark.usefixtures("poisoned_caches")

FAMILY = "qwen2_5_vl"
SHAPES = {  # each makes three guesses
    "dflash": {"drafter": "dflash", "block_size": 4, "layers": 2},
    "dspark": {"drafter": "dspark", "block_size": 3, "markov_rank": 16},
    "peagle": {"drafter": "peagle", "block_size": 3},
}
CHAIN, TREE = "[[0],[0,0],[0,0,0]]", "[[0],[1],[0,0],[0,1],[1,0],[0,0,0]]"
FLOORS = {"dflash": 1.3, "dspark": 1.6, "peagle": 1.4}  # of τ at 7 nodes

each_kind = pytest.mark.parametrize("kind", SHAPES)


@pytest.fixture(scope="module")
def target(zoo):
    return zoo.target(FAMILY)


@pytest.fixture(scope="module")
def trained(zoo, target):
    return cache(lambda kind: load_draft(zoo.trained_draft(FAMILY, **SHAPES[kind]), target))


@pytest.fixture(scope="module")
def plain(target):
    """Answers without a draft, by the kind of traffic. No draft has seen these prompts."""
    videos = [[frame_list(2 + n % 2, (48, 32), seed=n), f"Tell {n}"] for n in range(6)]
    mixed = zip([0, 1, 3, 1, 0, 2], cycle(SAMPLINGS.values()), strict=False)
    requests = {
        "images": [make_request(target, chat_parts(1, n), 32) for n in range(6)],
        "videos": [make_request(target, parts, 32) for parts in videos],
        "sampled": [
            make_request(target, chat_parts(0, n), 32, sampling={"seed": n, "do_sample": True})
            for n in range(6)
        ],
        "mixed": [
            make_request(target, chat_parts(images, n), 20 + 3 * n, sampling=sampling)
            for n, (images, sampling) in enumerate(mixed)
        ],
    }
    return cache(lambda name: [answer(make_engine(target), each) for each in requests[name]])


def tokens_per_step(engine, expected):
    """Serves those answers again, one joining at each step, and checks that no bit has changed."""
    running = []
    for each in expected:
        running.append(add(engine, each.request))
        engine.step()
    finish(engine, *running)
    for ours, theirs in zip(running, expected, strict=True):
        assert_same_answer(ours, theirs)
    assert engine.kv_cache.pool.free_slots == engine.kv_cache.pool.capacity
    return 1 + sum(s.stats.accepted for s in running) / sum(s.stats.steps for s in running)


def measure(target, draft, expected, nodes=7, tree=None):
    drafter = create_drafter(draft, target, tree and parse_paths(tree))
    engine = make_engine(target, drafter, nodes)
    tau = tokens_per_step(engine, expected)
    assert not engine.head.failures
    return tau


def clockless_planner():
    planner = TreePlanner(StepCosts({1: 1e-3, 64: 2e-3}), clock=lambda: 0.0, is_parallel=True)
    learn = planner.learn
    planner.learn = lambda seconds, *rest: learn(seconds and 1.5e-3, *rest)
    return planner


@pytest.mark.parametrize("setting", ["fixed size", "fixed tree", "planner", "tight cache"])
@each_kind
def test_a_changing_batch_equals_plain_runs_alone(target, trained, plain, kind, setting):
    paths = parse_paths(TREE) if setting == "fixed tree" else None
    options = {
        "fixed size": {"speculate": 8, "max_prefill_tokens": 13, "max_batch_size": 3},
        "fixed tree": {"speculate": 6},
        "planner": {"speculate": 31, "planner": clockless_planner()},
        "tight cache": {"speculate": 8, "cache_tokens": 144},
    }
    engine = make_engine(target, create_drafter(trained(kind), target, paths), **options[setting])
    assert tokens_per_step(engine, plain("mixed")) > 1.15
    assert not engine.head.failures
    assert bool(engine.statistics.preemptions) == (setting == "tight cache")


@pytest.mark.parametrize("spare_tokens", [0, 16], ids=["and of the cache", "alone"])
@each_kind
def test_a_block_may_reach_past_the_end_of_the_context(zoo, kind, spare_tokens):
    target = zoo.target("llama")
    context = target.spec.max_positions
    limits = Limits(context + spare_tokens, context, speculate=8)
    drafter = create_drafter(random_draft(target, kind, block_size=24), target)
    engine = Engine(target, drafter, limits)
    prompt = Prompt([40 + n % 97 for n in range(context - 30)])
    request = Request(prompt, 30, ignore_eos=True)
    ours = answer(engine, request)
    assert_same_answer(ours, answer(Engine(target, None, replace(limits, speculate=0)), request))
    assert len(ours.tokens) == context
    assert ours.stats.drafted and not engine.head.failures


@pytest.mark.parametrize("traffic", ["images", "videos"])
@each_kind
def test_a_trained_draft_is_accepted_on_unseen_prompts(target, trained, plain, kind, traffic):
    untrained = random_draft(target, kind, block_size=4)
    assert measure(target, trained(kind), plain(traffic)) > FLOORS[kind]
    assert measure(target, untrained, plain(traffic)) < 1.2


@each_kind
def test_the_targets_noise_raises_acceptance(target, trained, plain, kind):
    blind = create_drafter(trained(kind), target)
    ranked = blind._ranked
    blind._ranked = lambda sequence, *rest: ranked(SimpleNamespace(noise=None), *rest)
    without = tokens_per_step(make_engine(target, blind, speculate=7), plain("sampled"))
    assert measure(target, trained(kind), plain("sampled")) > 1.2 * without


@each_kind
def test_a_tree_accepts_at_least_as_much_as_the_chain_of_its_size(target, trained, plain, kind):
    chain = measure(target, trained(kind), plain("images"), nodes=3, tree=CHAIN)
    tree = measure(target, trained(kind), plain("images"), nodes=3)
    assert tree >= chain


def watched_engine(target, kind, **limits):
    """Its drafter keeps the logits of every node that it expands."""
    drafter = create_drafter(random_draft(target, kind, block_size=6), target)
    drafter.logits, ranked = [], drafter._ranked

    def keeping(sequence, logits, *rest):
        drafter.logits.append(logits.clone())
        return ranked(sequence, logits, *rest)

    drafter._ranked = keeping
    return make_engine(target, drafter, speculate=8, **limits)


def assert_as_if_cold(engine, kind, request):
    """Both the target's logits and the draft's, to the last bit."""
    cold = watched_engine(engine.target, kind, prefix_caching=False)
    poison_blank_pages(engine, engine.head.drafter._cache)
    engine.head.drafter.logits.clear()
    assert_same_answer(answer(engine, request), answer(cold, request))
    ours, theirs = (torch.stack(each.head.drafter.logits) for each in (engine, cold))
    assert torch.equal(ours, theirs) and not engine.head.failures


@each_kind
def test_a_hit_changes_no_logit_wherever_it_ends(target, kind):
    for padding in range(0, 16, 5):  # moves the pages' edges through the image
        engine, shared = watched_engine(target, kind), ["x" * padding, picture(1, (170, 60)), "???"]
        answer(engine, make_request(target, [*shared, "first question"], 4))
        assert_as_if_cold(engine, kind, make_request(target, [*shared, "second question"], 6))
        assert engine.statistics.reused_prompt_tokens >= 15


@pytest.mark.parametrize("speculate", [None, 0], ids=["drafted", "resting"])
@each_kind
def test_the_next_turn_reuses_the_pages_that_blocks_were_written_in(target, kind, speculate):
    engine, request = watched_engine(target, kind), make_request(target, ["Hello"], 50)
    tokens = answer(engine, replace(request, speculate=speculate)).tokens
    prompt = replace(request.prompt, tokens=[*tokens, 40])
    assert_as_if_cold(engine, kind, replace(request, prompt=prompt, max_new_tokens=6))
    assert engine.statistics.reused_prompt_tokens == (len(tokens) - 2) // 16 * 16 - 1


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("dflash", "fc.weight"),
        ("dflash", "norm.weight"),
        ("dspark", "layers.0.mlp.down_proj.weight"),
        ("dspark", "markov_head.markov_w1.weight"),
        ("peagle", "fc.weight"),
        ("peagle", "mask_hidden"),
    ],
)
def test_weights_that_are_not_numbers_cost_only_speed(target, plain, kind, tensor):
    draft = random_draft(target, kind, block_size=4)
    draft.tensors[tensor].fill_(torch.nan)
    engine = make_engine(target, create_drafter(draft, target), speculate=7)
    assert tokens_per_step(engine, plain("mixed")[:2]) == 1
    assert engine.head.failures == 2


@each_kind
def test_a_block_is_one_recorded_pass(target, kind, calls, monkeypatch):  # noqa: F811
    request = make_request(target, ["Hello"], 6)
    recorded, counted = watched_engine(target, kind), []
    drafter = recorded.head.drafter

    def counting(method):
        def call(items):
            before = Counter(calls)
            result = method(items)
            counted.append((method.__name__, calls - before))
            return result

        return call

    drafter.extend, drafter.propose = counting(drafter.extend), counting(drafter.propose)
    answer(recorded, request)
    assert {name for name, _ in counted} == {"extend", "propose"}
    for _, kernels in counted:  # beside it: embeddings, and DSpark's Markov head for each node
        assert kernels["replay"] == 1 and kernels.keys() <= {"replay", "take", "linear"}
        assert kernels["linear"] == (kernels["take"] if kind == "dspark" else 0)

    monkeypatch.setattr(target.backend, "record", lambda work: work)
    unrecorded = watched_engine(target, kind)
    answer(unrecorded, request)
    assert calls["linear"] > 2 * sum(kernels["linear"] for _, kernels in counted)
    assert torch.equal(torch.stack(drafter.logits), torch.stack(unrecorded.head.drafter.logits))


@pytest.mark.parametrize(("old", "new"), list(permutations([*SHAPES, "eagle3"], 2)))
def test_running_answers_gain_from_a_swap_between_kinds(zoo, target, trained, plain, old, new):
    """An old draft of one layer hands its KV cache on, if the entries have the same places."""
    engine = make_engine(target, create_drafter(random_draft(target, old), target), speculate=7)
    running = [add(engine, each.request) for each in plain("images")]
    while not all(len(sequence.answer) > 2 for sequence in running):
        engine.step()
    before = sum(sequence.stats.accepted for sequence in running)
    draft = load_draft(zoo.trained_draft(FAMILY), target) if new == "eagle3" else trained(new)
    engine.swap_drafter(create_drafter(draft, target), new)
    finish(engine, *running)
    for ours, theirs in zip(running, plain("images"), strict=True):
        assert_same_answer(ours, theirs)
    assert sum(sequence.stats.accepted for sequence in running) > before + 20
    assert not engine.head.failures

"""A language model as the draft on the cuda backend, where each level is a graph."""

from collections import Counter

import pytest

from tests.support.driving import add, finish, make_engine, make_request, token_ids
from tests.support.gpu import PLACES, cuda_target
from tests.support.language_drafts import tokens_per_step
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.language_model.network import Passes
from tgi_eagle.drafts.language_model.self_drafter import SelfDrafter
from tgi_eagle.drafts.language_model.small_model import SmallModelDrafter
from tgi_eagle.engine.builder import build_engine, resolved
from tgi_eagle.loading.target import load_target
from tgi_eagle.speculate.drafter import TreeBudget

SAMPLINGS = [{}, {"temperature": 0.8, "seed": 2**64 - 1}]


def answers(engine, tokens):
    requests = [
        make_request(engine.target, [f"{seed}?"], tokens, sampling=sampling)
        for seed, sampling in enumerate(SAMPLINGS)
    ]
    running = [add(engine, request) for request in requests]
    finish(engine, *running)
    return running


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("family", "kind", "cache_dtype"), [("gemma3", "self", "fp8_e4m3fn"), ("llama", "small", None)]
)
def test_a_levels_graph_guesses_what_an_eager_pass_does(
    zoo, monkeypatch, place, family, kind, cache_dtype
):
    monkeypatch.setattr("tgi_eagle.drafts.language_model.drafter._GRAPH_ROWS", (8,))
    target = cuda_target(zoo, family, place, kv_cache_dtype=cache_dtype)
    options = ModelOptions(tree="[[0],[1],[0,0]]")
    if kind == "self":
        drafter = SelfDrafter(target, options)
    else:
        drafter = SmallModelDrafter(zoo.folder(family), target, options)
    engine = make_engine(target, drafter, 3, cache_tokens=256)
    passes, replays = drafter._passes, []
    replay, run = passes._graphs.replay, passes.run

    tolerance = 0.5 if place == "gpu" else 1e-3

    def compared(step, queries):
        guesses = run(step, queries)
        if place == "gpu" or len(replays) == 2:  # the interpreter is slow
            for ours, eager in zip(guesses, Passes.run(passes, step, queries), strict=True):
                assert [p for _, p in ours] == pytest.approx([p for _, p in eager], abs=tolerance)
                assert ours[0][0] in dict(eager)
        return guesses

    monkeypatch.setattr(passes._graphs, "replay", lambda *a: replays.append(a) or replay(*a))
    monkeypatch.setattr(passes, "run", compared)
    running = answers(engine, 40 if place == "gpu" else 6)
    assert len(replays) > 1 and tokens_per_step(running) > 1.5 and not engine.head.failures


@pytest.mark.interpreted
@pytest.mark.parametrize(("family", "draft"), [("gemma3", "self"), ("llama", "llama")])
def test_on_a_fake_gpu_a_server_starts_and_each_level_is_one_replay(
    zoo, monkeypatch, family, draft
):
    """The fake fails on a host tensor in the wrong place. It skips the kernels that compute."""
    from tests.support.fake_cuda import fake_cuda
    from tgi_eagle.backends.cuda import open_gpu

    monkeypatch.setattr("tgi_eagle.engine.builder.GPU_PREFILL_TOKENS", 96)
    monkeypatch.setattr("tgi_eagle.engine.warm_up._GRAPH_BYTES", 1 << 20)
    monkeypatch.setattr("tgi_eagle.engine.pass_timing._ROUNDS", 1)
    monkeypatch.setattr("tgi_eagle.engine.pass_timing._ROWS", (1,))
    monkeypatch.setattr("tgi_eagle.drafts.language_model.drafter._GRAPH_ROWS", (4,))
    options = ModelOptions(
        str(zoo.folder(family)),
        draft=draft if draft == "self" else str(zoo.folder(draft)),
        tree="[[0],[0,0]]",
        fills_memory=True,
        cuda_graphs=(1,),
        image_cache_mib=2,
    )
    with fake_cuda({"_place_trees"}.__contains__) as gpu:
        options = resolved(options)
        engine = build_engine(options, load_target(options, open_gpu(options)), None)
        add(engine, make_request(engine.target, ["a"], 99))
        for _ in range(3):
            gpu.calls.clear()
            engine.step()
        counts = Counter(call.kind for call in gpu.calls)
    assert (counts["replay"], counts["wait"], counts["launch"], counts["pageable"]) == (3, 3, 0, 0)
    assert not engine.head.failures

    # A planner's probe, for a batch that no graph holds.
    crowd = [TreeBudget(each, 3, 3, floor=0.1) for each in engine.sequences.values()] * 5
    assert list(engine.head.drafter.propose(crowd).counts) == [0] * 5


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_vl"])
@pytest.mark.parametrize("speculate", [None, 4], ids=["auto", "fixed"])
def test_self_serves_beside_the_targets_graphs(zoo, family, speculate):
    target, folder = cuda_target(zoo, family, "gpu"), str(zoo.folder(family))
    options = resolved(ModelOptions(folder, draft="self", speculate=speculate, max_batch_size=4))
    engine = build_engine(options, target, None)
    running = answers(engine, 40)
    for ours, plain in zip(running, answers(make_engine(target), 40), strict=True):
        pairs = enumerate(zip(token_ids(ours), token_ids(plain), strict=True))
        alike = next((index for index, (a, b) in pairs if a != b), 40)  # a tie may flip
        actual, expected = ([t.logprob for t in each.answer[:alike]] for each in (ours, plain))
        assert alike > 4 and actual == pytest.approx(expected, abs=0.05)
    assert not engine.head.failures and (speculate is None or tokens_per_step(running) > 1.5)

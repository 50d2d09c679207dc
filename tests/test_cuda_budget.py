"""What a GPU step may cost. Without a GPU, counts stand in for times."""

from dataclasses import replace

import pytest

pytest.importorskip("triton")

from tests.support.budget import counted
from tests.support.driving import add, make_engine, make_request, random_draft
from tests.support.gpu import cuda_target
from tests.support.graph_double import RecorderDouble
from tests.support.towers import tower_attention_calls_a_layer
from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.inputs.prompt import linear_layout
from tgi_eagle.speculate.costs import DraftPass, DraftPassCosts, StepCosts
from tgi_eagle.speculate.planner import TreePlanner

pytestmark = pytest.mark.interpreted


def launches(target, layers):
    """Of one token's pass through the first few layers, with attention split as on a large GPU."""
    stack, builder = target.decoder._stack, StepBuilder()
    builder.add_chain(PageTable(16, [0]), linear_layout, 0, [0])
    step, cache = builder.build(), stack.create_kv_cache(16)
    embeddings, recorder = target.decoder.embed(step.tokens), RecorderDouble()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stack, "_layers", stack._layers[:layers])
        patch.setattr(target.backend, "multiprocessors", 132)
        recorder.capture(lambda: stack.run(embeddings, step, cache, ()))
    return len(recorder.graphs[0].calls)


@pytest.mark.parametrize(("family", "most"), [("llama", 12), ("gemma3", 14)])
def test_launches_a_layer(zoo, family, most):
    target = cuda_target(zoo, family, "cpu")
    assert 9 < (launches(target, 4) - launches(target, 2)) / 2 <= most


@pytest.fixture(scope="module")
def engine(zoo):
    target = cuda_target(zoo, "llama", "cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tgi_eagle.speculate.tuning.DEVICE_TREE_SIZES", ())  # fewer to capture
        patch.setattr("tgi_eagle.engine.device_verifier.default_graph_sizes", lambda most: (most,))
        drafter = create_drafter(random_draft(target), target)
        return make_engine(target, drafter, speculate=15, cuda_graphs=(2,))


@pytest.mark.parametrize("case", ["greedy", "sampled", "auto"])
def test_a_step_of_15_nodes(engine, case):
    sampling = {"seed": 3, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
    sampling = sampling if case == "sampled" else {}
    request = make_request(engine.target, ["abab"], 99, sampling=sampling, top_n_tokens=2)
    running = [add(engine, request)]
    engine.head.planner = None
    if case == "auto":  # with rows and passes for free, and a neighbour that wants no tree
        free = DraftPassCosts({DraftPass(2, 15): 0.0})
        engine.head.planner = TreePlanner(StepCosts({1: 1e9, 64: 1e9}), free)
        engine.head.record_step = lambda seconds: None
        running.append(add(engine, replace(request, speculate=0)))
    while running[0].stats.steps < 1:
        engine.step()
    before = running[0].stats.drafted
    with counted() as counts:
        engine.step()
    assert running[0].stats.drafted - before == 15
    assert counts["operations"] <= 30
    assert (counts["uploads"], counts["replays"], counts["reads"]) == (2, 2, 1)
    assert not engine.statistics.eager_steps and not engine.head.failures
    for sequence in running:
        engine.abort(sequence.id)


def test_a_plain_step_and_one_without_a_graph(zoo):
    target = cuda_target(zoo, "llama", "cpu")
    engine = make_engine(target, cuda_graphs=(1,))
    add(engine, make_request(target, ["a"]))
    engine.step()
    with counted() as counts:
        engine.step()
    assert (counts["uploads"], counts["replays"], counts["reads"]) == (1, 1, 1)
    assert counts["operations"] <= 30 and not engine.statistics.eager_steps

    add(engine, make_request(target, ["b"]))
    engine.step()
    with counted() as counts:
        engine.step()
    assert (counts["uploads"], counts["replays"], counts["reads"]) == (1, 0, 1)
    assert counts["operations"] > 30 and engine.statistics.eager_steps == 1


def test_qwens_tower_makes_one_attention_call_a_layer_for_a_1080p_picture(zoo):
    assert tower_attention_calls_a_layer(zoo) == 1


def test_the_host_benchmark_keeps_its_trees_once_replays_are_stubbed():
    from tgi_eagle.bench.host_time import host_seconds

    assert host_seconds(batch=1, nodes=1, samples=True, steps=20) > 0  # it raises for a lost tree

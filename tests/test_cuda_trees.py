"""Trees that the host has not read: the device lays them out and follows them as the host would."""

import math
import random
from dataclasses import replace
from itertools import cycle

import pytest
import torch

pytest.importorskip("triton")

from tests.support.driving import add, answer, finish, make_engine, make_request, token_ids
from tests.support.gpu import PLACES, cuda_backend, cuda_target
from tests.support.scripted import ScriptedDrafter
from tests.test_draft_failures import BrokenDrafter
from tgi_eagle.backends.cuda import transfer
from tgi_eagle.backends.cuda.kernels.trees import TreePlan, follow_paths, place_trees
from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.device_batch import tree_words
from tgi_eagle.engine.device_verifier import MERGING
from tgi_eagle.speculate.acceptance import accept
from tgi_eagle.speculate.calibration import (
    Calibration,
    merge_probs,
    node_probs_of,
    path_probs_of,
    tree_of,
)
from tgi_eagle.speculate.proposal import Proposal
from tgi_eagle.speculate.step_trees import StepTrees, UnreadTree


def random_tree(rng, nodes, is_chain=False, tokens=3):
    tree = Tree(0)
    while len(tree) <= nodes:
        parent, token = rng.randrange(len(tree)), rng.randrange(tokens)
        parent = len(tree) - 1 if is_chain else parent
        if tree.child(parent, token) is None:
            tree.add(parent, token, tree.logprobs[parent] + math.log(rng.uniform(0.2, 0.9)))
    return tree


def step_for(tree):
    """After a row of another sequence, on shuffled pages, with rotary positions that lag."""
    builder, table = StepBuilder(), PageTable(16, [3, 1, 7, 5, 2, 6])
    builder.add_chain(PageTable(16, [0]), lambda i: (i, i, i), 0, [9])
    builder.add_chain(table, lambda i: (i - 4,) * 3, 13, [0])
    builder.add_nodes(table, lambda i: (i - 4,) * 3, 13, tree, first=1)
    return builder.build()


@pytest.mark.parametrize(
    ("drafted", "chained", "nodes"),
    [(0, 9, 9), (7, 0, 7), (15, 0, 4), (63, 0, 63), (7, 5, 7), (15, 31, 31), (3, 2, 3), (15, 6, 9)],
)
@pytest.mark.parametrize("place", PLACES)
def test_the_device_merges_and_lays_out_a_tree_as_the_host_does(place, drafted, chained, nodes):
    backend, rng = cuda_backend(place), random.Random(drafted + chained)
    draft, given = random_tree(rng, drafted), random_tree(rng, chained, is_chain=drafted > 0)
    calibration = Calibration()
    calibration._hits = [rng.uniform(1, 2.1) for _ in calibration._hits]
    expected = given
    if drafted:
        merged = merge_probs(calibration.corrected(node_probs_of(draft)), node_probs_of(given))
        probs = path_probs_of(merged)
        expected = tree_of(0, sorted(probs, key=probs.get, reverse=True)[:nodes])
    theirs = step_for(expected)

    fan = step_for(StepTrees(unread={0: UnreadTree(0, drafted, nodes)}).layout(0))
    fan = replace(fan, branch_slots=torch.zeros_like(theirs.branch_slots))
    ours = replace(fan, **{name: backend.upload(t) for name, t in fan.tensors.items()})
    plans = torch.tensor(
        [[0] * len(TreePlan._fields), TreePlan(1, 0, nodes, 2, drafted, 0, chained)]
    )
    heap = transfer.upload(
        {"heap": tree_words(given, chained, calibration.factors)}, backend.device
    )
    proposal = Proposal.from_trees([random_tree(rng, 2), draft]).tensors
    parents = backend.indices([-1] * (1 + nodes))
    tensors = [backend.upload(each) for each in proposal]
    place_trees(ours, parents, backend.upload(plans), heap["heap"], tensors, 50, MERGING)

    assert parents.tolist() == [-1, *expected.parents[1:]]
    for name, tensor in theirs.tensors.items():
        assert ours.tensors[name].tolist() == tensor.tolist(), name


@pytest.mark.parametrize("place", PLACES)
def test_the_device_follows_the_path_that_the_host_accepts(place):
    backend, rng = cuda_backend(place), random.Random(0)
    links, firsts, sizes, expected = [], [], [], []
    for nodes in (0, 3, 15, 40, 63, 63, 20, 9):
        tree, first = random_tree(rng, nodes, tokens=2), len(links)
        chosen = [rng.randrange(2) for _ in tree.tokens]
        parents = [-1, *(first + parent for parent in tree.parents[1:])]
        links += zip(tree.tokens, parents, chosen, strict=True)
        expected.append([(first + node, chosen[node]) for node in accept(tree, chosen.__getitem__)])
        firsts.append(first)
        sizes.append(len(tree))
    given = backend.upload(torch.tensor(links)), backend.indices([*firsts, 0])
    rows, tokens, lengths = follow_paths(*given, backend.indices([*sizes, 0]), longest=5)

    assert lengths.tolist() == [min(len(path), 5) for path in expected] + [0]
    for path, own_rows, own_tokens in zip(expected, rows.tolist(), tokens.tolist(), strict=False):
        assert list(zip(own_rows, own_tokens, strict=True))[: len(path)] == path[:5]
    assert max(map(len, expected)) > 5


@pytest.mark.interpreted
@pytest.mark.parametrize("is_async", [False, True])
def test_deep_trees_of_any_drafter_are_accepted_in_a_graph(zoo, is_async):
    target, reference = cuda_target(zoo, "qwen2_5_vl", "cpu"), zoo.target("qwen2_5_vl")
    request = make_request(target, ["a"], 20)
    plain = answer(make_engine(reference), request)
    drafter = ScriptedDrafter([plain], cycle([11, 2]), is_async)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tgi_eagle.engine.device_verifier.default_graph_sizes", lambda most: (most,))
        engine = make_engine(target, drafter, 24, cuda_graphs=(1,))
    sequence = answer(engine, request)
    assert token_ids(sequence) == token_ids(plain)
    assert (sequence.stats.steps, engine.statistics.eager_steps) == (3, 0)


@pytest.mark.interpreted
@pytest.mark.parametrize("fault", ["bad token", "bad parent", "NaN"])
def test_a_faulty_unread_tree_marks_its_own_request_alone(zoo, fault):
    target = cuda_target(zoo, "llama", "cpu")
    requests = [make_request(target, [letter], 3) for letter in "ab"]
    engine = make_engine(target, BrokenDrafter(fault, requests[:1], is_async=True))
    running = [add(engine, request) for request in requests]
    finish(engine, *running)
    assert [*map(token_ids, running)] == [zoo.oracle("llama").greedy([x], 3) for x in "ab"]
    assert [sequence.stats.drafted for sequence in running] == [0, 1]
    assert engine.head.failures == 1

"""The trees of a block's guesses, on the host and on the device, against brute force."""

import math
from functools import partial
from itertools import product

import pytest
import torch

from tests.support.gpu import PLACES, cuda_backend
from tgi_eagle.speculate.block_tree import best_first_tree, fixed_tree, token_path
from tgi_eagle.speculate.device_search import HOPELESS, SearchShape, grow_on_device
from tgi_eagle.speculate.proposal import Proposal, build_tree
from tgi_eagle.speculate.tree_search import parse_paths

VOCAB = 3
SIZES = [(1, 4), (2, 4), (7, 1), (7, 4), (20, 5), (63, 4), (63, 2)]  # nodes and depth


def random_table(seed, depth, is_markov):
    """Log-probabilities `[depth, previous token, token]`, from sure to flat."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(depth, VOCAB if is_markov else 1, VOCAB, generator=generator)
    return (logits * (0.3, 1, 4)[seed % 3]).log_softmax(2).expand(-1, VOCAB, -1)


def children(table, path):
    logprobs, tokens = table[len(path), path[-1] if path else 0].sort(descending=True)
    return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))


def brute_force(table, nodes):
    values, scores = table.tolist(), {}
    for length in range(1, len(table) + 1):
        for path in product(range(VOCAB), repeat=length):
            steps = zip(values, (0, *path), path, strict=False)
            scores[path] = sum(level[before][token] for level, before, token in steps)
    return {path: scores[path] for path in sorted(scores, key=scores.get, reverse=True)[:nodes]}


def scores_of(tree):
    return {token_path(tree, node): tree.logprobs[node] for node in range(1, len(tree))}


def device_trees(backend, tables, nodes, is_markov):
    """Each one's nodes, from `tables` `[batch, depth, previous token, token]`."""
    from tgi_eagle.backends.cuda.kernels.block_trees import best_first_trees

    shape = SearchShape.exact(nodes, VOCAB, tables.shape[1])
    tables, each = backend.upload(tables), backend.indices(range(len(tables)))[:, None]

    def expand(depth, tokens, above=None):
        return tables[each, depth, tokens].flatten(0, 1).topk(shape.children)

    if is_markov:
        tensors = grow_on_device(shape, expand(0, torch.zeros_like(each)), expand)
    else:
        ranked = tables[:, : shape.levels, 0].topk(shape.children)
        tensors = best_first_trees(*ranked, shape.nodes, HOPELESS)
    return Proposal(*tensors, counts=[shape.nodes] * len(tables)).read()


@pytest.mark.parametrize("is_markov", [False, True])
@pytest.mark.parametrize(("nodes", "depth"), SIZES)
def test_the_host_finds_the_likeliest_paths_in_order(nodes, depth, is_markov):
    for seed in range(9):
        table = random_table(seed, depth, is_markov)
        found = scores_of(best_first_tree(0, nodes, depth, partial(children, table)))
        expected = brute_force(table, nodes)
        assert list(found) == list(expected) and found == pytest.approx(expected)


def test_a_node_below_the_floor_gets_no_children():
    table = torch.tensor([0.6, 0.3, 0.1]).log().expand(4, VOCAB, -1)
    found = scores_of(best_first_tree(0, 63, 4, partial(children, table), floor=0.35))
    assert set(found) == {(*path, t) for path in [(), (0,), (0, 0)] for t in range(VOCAB)}


def test_a_fixed_tree_follows_its_ranks_as_deep_as_allowed():
    table = torch.tensor([0.1, 0.6, 0.3]).log().expand(3, VOCAB, -1)
    paths = parse_paths("[[0], [2], [0, 1], [0, 1, 0]]")
    found = scores_of(fixed_tree(0, paths, 2, partial(children, table)))
    probs = {path: math.exp(score) for path, score in found.items()}
    assert probs == pytest.approx({(1,): 0.6, (0,): 0.1, (1, 2): 0.18})


@pytest.mark.parametrize("is_markov", [False, True])
@pytest.mark.parametrize(("nodes", "depth"), SIZES)
@pytest.mark.parametrize("place", PLACES)
def test_the_device_finds_them_too(place, nodes, depth, is_markov):
    seeds = range(30 if is_markov else 2)  # the interpreter is slow
    tables = torch.stack([random_table(seed, depth, is_markov) for seed in seeds])
    trees = device_trees(cuda_backend(place), tables, nodes, is_markov)
    for table, tree in zip(tables, trees, strict=True):
        found = scores_of(build_tree(0, tree, VOCAB))
        assert found == pytest.approx(brute_force(table, nodes), abs=1e-4)


@pytest.mark.parametrize("is_markov", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_sure_block_gives_a_chain_and_nan_fails_its_own_tree_alone(place, is_markov):
    tables = torch.tensor([0.01, 0.98, 0.01]).log().repeat(3, 16, VOCAB, 1)
    tables[1, 0] = tables[2, 2] = math.nan
    sure, failed, cut = device_trees(cuda_backend(place), tables, 16, is_markov)
    assert (1,) * 16 in scores_of(build_tree(0, sure, VOCAB))
    with pytest.raises(ArithmeticError):
        build_tree(0, failed, VOCAB)
    likely = [p for p, score in scores_of(build_tree(0, cut, VOCAB)).items() if score > HOPELESS]
    assert len(likely) == VOCAB + VOCAB**2

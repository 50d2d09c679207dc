"""Medusa, the MLP speculator, lookup and fixed trees. None of them may change an answer."""

import math
import shutil

import pytest
from safetensors.torch import load_file
from torch.nn import functional

from tests.support.checkpoints import chat_parts, edit_json
from tests.support.driving import (
    answer,
    assert_same_answer,
    make_engine,
    make_request,
    token_ids,
    trained_drafter,
)
from tests.support.layouts import write, write_medusa, write_mlp
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.pages import PageTable
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.builder import load_engine
from tgi_eagle.engine.replay import Recording, replay
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.speculate.drafter import SequenceData, TreeBudget
from tgi_eagle.speculate.lookup import LookupDrafter
from tgi_eagle.speculate.proposal import build_tree
from tgi_eagle.speculate.tree_search import parse_paths

SEEDED = {"seed": 3, "temperature": 0.8}
PATHS = "[[0], [1], [2], [0, 0], [0, 1], [2, 0], [0, 0, 0], [0, 1, 1]]"


def proposals(zoo, folder, parts):
    """Each step's tree of PATHS, with the target's final state that chose its root."""
    target, trees = zoo.target("llama"), {}
    drafter = create_drafter(load_draft(folder, target), target, parse_paths(PATHS), quantize=False)
    propose = drafter.propose

    def noting(budgets):
        proposal, tokens = propose(budgets), budgets[0].sequence.tokens
        trees[len(tokens) - 1] = build_tree(tokens[-1], proposal.read()[0], target.spec.vocab_size)
        return proposal

    drafter.propose = noting
    request = make_request(target, parts)
    drafted = answer(make_engine(target, drafter, speculate=8), request)
    assert_same_answer(drafted, answer(make_engine(target), request))
    final = zoo.oracle("llama").run(parts, token_ids(drafted)).final
    whole = [(tree, final[root - 1]) for root, tree in trees.items() if len(tree) == 9]
    assert len(whole) > 10
    return whole


def assert_follows_ranks(tree, logits_below):
    nodes = {(): 0}
    for path in parse_paths(PATHS):
        parent = nodes[path[:-1]]
        tokens = [tree.tokens[0], *(tree.tokens[node] for node in tree.paths[parent])]
        nodes[path] = tree.child(parent, int(logits_below(tokens).topk(3).indices[path[-1]]))
        assert nodes[path] is not None


@pytest.mark.parametrize("layout", ["tgi", "tgi-shared-head", "pickle", "modelopt", "tensorrt"])
def test_medusa_proposes_what_its_heads_rank(zoo, tmp_path, layout):
    target, layers = zoo.target("llama"), 1 if layout == "tgi-shared-head" else 2
    file = "medusa_lm_head.pt" if layout == "pickle" else "medusa_lm_head.safetensors"
    tensors, folder = write_medusa(tmp_path, target, layers == 2, layers, file), tmp_path
    if layout in ("modelopt", "tensorrt"):
        renames = {r"(\d)\.2\.": r"\1.lm_head.", r"(\d)\.(\d)": r"\1.medusa_layers.\2"}
        renames = (renames if layout == "tensorrt" else {}) | {r"(?=\d)": "medusa_heads."}
        settings = {"medusa": {"num_medusa_heads": 3, "num_medusa_layers": 2}}
        model = load_file(zoo.folder("llama") / "model.safetensors")
        folder = write(tmp_path / "whole", settings, model | tensors, renames)

    def logits(state, head):
        for name in (f"{head}.{layer}.linear" for layer in range(layers)):
            state = state + functional.silu(
                tensors[f"{name}.weight"] @ state + tensors[f"{name}.bias"]
            )
        return (
            tensors.get(f"{head}.{layers}.weight", zoo.oracle("llama").model.lm_head.weight) @ state
        )

    for tree, state in proposals(zoo, folder, chat_parts(0)):
        assert_follows_ranks(tree, lambda tokens, state=state: logits(state, len(tokens) - 1))


@pytest.mark.parametrize("tied", [False, True])
def test_the_mlp_speculator_proposes_what_its_stages_rank(zoo, tmp_path, tied):
    tensors = write_mlp(tmp_path, zoo.target("llama"), tied)
    kept = 0.5 ** (1 / 6)

    def logits(state, tokens):
        if tied:
            state = state / state.square().mean().sqrt() / math.sqrt(2)
        for stage, token in enumerate(tokens):
            own, projection = (0, min(stage, 1)) if tied else (stage, stage)
            state = kept * tensors[f"proj.{projection}.weight"] @ state
            state = state + math.sqrt((1 - kept**2) * 10) * tensors[f"emb.{own}.weight"][token]
            state = state / state.square().mean().sqrt()
            state = functional.gelu(state * tensors[f"ln.{own}.weight"] + tensors[f"ln.{own}.bias"])
        return tensors[f"head.{own}.weight"] @ state

    for tree, state in proposals(zoo, tmp_path, chat_parts(0)):
        assert_follows_ranks(tree, lambda tokens, state=state: logits(state, tokens))


@pytest.mark.parametrize("kind", ["medusa", "mlp", "modelopt"])
def test_a_speculator_given_as_the_model_names_its_base(zoo, tmp_path, kind):
    target = zoo.target("llama")
    tensors, folder = (write_mlp if kind == "mlp" else write_medusa)(tmp_path, target), tmp_path
    if kind == "modelopt":
        folder = shutil.copytree(zoo.folder("llama"), tmp_path / "model")
        whole = load_file(folder / "model.safetensors") | tensors
        shutil.copy(
            write(tmp_path / "x", {}, whole, {r"(?=\d)": "medusa_heads."}) / "model.safetensors",
            folder,
        )
        edit_json(folder / "config.json", medusa={"num_medusa_heads": 3, "num_medusa_layers": 2})
    engine = load_engine(ModelOptions(str(folder), speculate=3))
    drafted = answer(engine, make_request(engine.target, chat_parts(0), ignore_eos=False))
    assert token_ids(drafted) == zoo.oracle("llama").greedy(chat_parts(0), 24)
    assert drafted.stats.drafted
    with pytest.raises(SetupError, match="4 deep, but this draft sees 3"):
        load_engine(ModelOptions(str(folder), tree="[[0],[0,0],[0,0,0],[0,0,0,0]]"))


@pytest.mark.parametrize("sampling", [{}, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize(
    "shape",
    [{"drafter": "eagle1"}, {"drafter": "medusa"}, {"parallel_heads": 2}, {"paths": PATHS}],
    ids=str,
)
def test_every_trained_drafter_is_accepted_and_changes_nothing(zoo, shape, sampling):
    target = zoo.target("gemma3")
    shape = {"paths": parse_paths(PATHS)} if "paths" in shape else shape
    engine = make_engine(target, trained_drafter(zoo, "gemma3", **shape), speculate=7)
    for seed in range(6):
        request = make_request(target, chat_parts(1, seed), 32, sampling=sampling)
        assert_same_answer(answer(engine, request), answer(make_engine(target), request))
    assert engine.statistics.image_trees.tokens_per_step > 1.3


@pytest.mark.parametrize("shape", [{}, {"drafter": "medusa"}], ids=str)
def test_a_replay_counts_what_the_engine_counts(zoo, shape):
    target = zoo.target("gemma3")
    drafter = trained_drafter(zoo, "gemma3", **shape)
    engine, recordings = make_engine(target, drafter, speculate=5), []
    for seed in range(4):
        request = make_request(target, chat_parts(1 + seed % 2, seed), 30)
        tokens = token_ids(answer(engine, request))
        recordings.append(Recording.make(target, request.prompt, tokens, drafter.aux_layer_ids))
    served = engine.statistics.image_trees.by_accepted
    assert replay(target, drafter, recordings, 5).by_accepted == served


def looked_up(tokens, nodes=5):
    context = SequenceData(Prompt(tokens[:2]), tokens, PageTable(16), None)
    return LookupDrafter().propose([TreeBudget(context, nodes, nodes)]).tokens.tolist()


def test_lookup_continues_the_longest_match():
    assert looked_up([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 8, 1, 2, 3], 3) == [4, 5, 6]
    assert looked_up([1, 2, 3, 9, 2, 4, 8, 2], 2) == [4, 8]  # the latest, among equals
    assert looked_up([5, 1, 2, 1, 2]) == [1, 2, 1, 2, 1]
    assert looked_up([1, 2, 3]) == []


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_speculate_without_a_draft_means_lookup(zoo, family):
    engine = load_engine(ModelOptions(str(zoo.folder(family)), speculate=5))
    assert isinstance(engine.head.drafter, LookupDrafter)
    target, accepted = engine.target, 0
    for seed in range(3):
        parts = chat_parts(int(family == "gemma3"), seed)
        request = make_request(target, parts, 150, sampling=SEEDED if seed == 2 else {})
        drafted = answer(engine, request)
        assert_same_answer(drafted, answer(make_engine(target), request))
        accepted += drafted.stats.accepted
    assert accepted > 10

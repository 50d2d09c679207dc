"""The drafts that guess several places at once, in a GPU's graphs, against the host's drafters."""

import math
import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from tests.support.checkpoints import chat_parts
from tests.support.driving import add, make_engine, make_request, token_ids
from tests.support.gpu import PLACES, cuda_target
from tests.support.narrow_drafts import ONLY_ITS_TOKENS, TOKENS, narrow_draft
from tgi_eagle.core.pages import PageTable
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.speculate.block_tree import token_path
from tgi_eagle.speculate.device_drafter import VerifiedRows, VerifiedTree
from tgi_eagle.speculate.drafter import Committed, Noise, SequenceData, TreeBudget
from tgi_eagle.speculate.proposal import build_tree

NODES, PAGES = 6, 8  # of each sequence
SLIDING = {"windows": (9, None), "causal_layers": "sliding", "window_from_anchor": False}
DRAFTS = [
    {"drafter": "dflash", "block_size": 8, "logit_softcap": 3.0, **SLIDING},
    {"drafter": "dflash", "block_size": 3, "lookback": 5, "sample_from_anchor": True},
    {"drafter": "dspark", "block_size": 5},
    {"drafter": "peagle", "block_size": 5},
    {"drafter": "medusa"},
    {"drafter": "eagle3", "parallel_heads": 2},
]


class Pair:
    """A draft on the device and on the host, which get the same made-up aux states."""

    def __init__(self, zoo, place, config):
        targets = cuda_target(zoo, "qwen2_5_vl", place), zoo.target("qwen2_5_vl", "reference")
        draft = narrow_draft(targets[1], **config)
        self.device, self.host = (create_drafter(draft, each, quantize=False) for each in targets)
        self.backend, self.tolerance = targets[0].backend, 0.03 if place == "gpu" else 1e-3
        self._target, self._generator = targets[1], torch.Generator().manual_seed(0)
        self._pages = random.Random(0).sample(range(3 * PAGES), 3 * PAGES)
        for drafter in (self.device, self.host):
            drafter.allocate(3 * PAGES * 16)
        if self.device.slot_bytes:
            self.device._cache.entries.fill_(torch.nan)
        self._twins = {}

    def aux(self, rows):
        return torch.randn(rows, self.host._aux_width, generator=self._generator)

    def upload(self, aux):
        return self.backend.upload(aux).to(self.backend.dtype)

    def start(self, parts, noise=None):
        prompt = make_request(self._target, parts).prompt
        table = PageTable(16, [self._pages.pop() for _ in range(PAGES)])
        sequence = SequenceData(prompt, [*prompt.tokens, TOKENS[0]], table, noise)
        self._twins[sequence] = replace(sequence, draft=replace(sequence.draft))
        aux = self.aux(len(prompt.tokens))
        self.device.extend([Committed(sequence, 0, self.upload(aux))])
        self.host.extend([Committed(self._twins[sequence], 0, aux)])
        return sequence

    def step(self, lengths, stunted=()):
        """Runs the device ahead, after a tree in which each accepts so many tokens."""
        trees, links = [], []
        for sequence, length in lengths.items():
            first, position = len(links), len(sequence.tokens) - 1
            path = [sequence.tokens[-1], *(TOKENS[(position + i) % 3] for i in range(length))]
            links += [(path[0], -1, path[1]), (0, first, 0)]  # the root, and a decoy
            links += [(path[i], first + i * (i > 1), path[i + 1]) for i in range(1, length)]
            trees.append(
                VerifiedTree(sequence, first, length + 1, position, sequence not in stunted)
            )
        aux = self.aux(len(links))
        rows = VerifiedRows(trees, self.backend.upload(torch.tensor(links)), self.upload(aux))
        proposal = self.device.propose_ahead(rows, NODES)
        for sequence, first, size, position, _ in trees:
            accepted = [first, *range(first + 2, first + size)]
            sequence.tokens += [links[row][2] for row in accepted]
            self.host.extend([Committed(self._twins[sequence], position, aux[accepted])])
        return dict(zip(lengths, proposal.read(), strict=True))

    def assert_same_tree(self, sequence, nodes):
        """A path may be missing from one only if it ties with that one's last."""
        budget = TreeBudget(self._twins[sequence], NODES, NODES, floor=1e-9)
        ours, theirs = probs_of(nodes), probs_of(self.host.propose([budget]).read()[0])
        assert len(ours) == len(theirs) == NODES
        for path in ours.keys() | theirs.keys():
            found = [probs.get(path, min(probs.values())) for probs in (ours, theirs)]
            assert found[0] == pytest.approx(found[1], abs=self.tolerance), path
        return max(map(len, ours))


def probs_of(nodes):
    tree = build_tree(0, nodes, max(TOKENS) + 1)
    return {token_path(tree, node): math.exp(tree.logprobs[node]) for node in range(1, len(tree))}


@pytest.mark.parametrize("config", DRAFTS, ids=str)
@pytest.mark.parametrize("place", PLACES)
@torch.inference_mode()
def test_a_graph_finds_the_hosts_trees(zoo, place, config):
    """Greedy after an image, and sampled, beside padding and a sequence that may not grow."""
    pair = Pair(zoo, place, config)
    device, recorder = pair.device, pair.backend.create_recorder()
    with pair.backend.stepping():
        device.capture(recorder, [3], [NODES], rows=16, pages=PAGES)
        greedy, sampled = pair.start(chat_parts(1)), pair.start(["abc"], Noise(7, 0.7))
        longest = device.newest_rows(2, NODES)
        trees = pair.step({greedy: longest, sampled: 1}, stunted=[sampled])
        depths = [pair.assert_same_tree(greedy, trees[greedy])]
        trees = pair.step({sampled: 3, greedy: 1})
        depths += [pair.assert_same_tree(*each) for each in trees.items()]
        assert not device.ran_eagerly and max(depths) > 2
        if place == "cpu":
            assert [graph.replays for graph in recorder.graphs] == [2]

        # As a draft is judged: after `extend`, and with no graph.
        device.drop_graphs()
        recorder.close()
        fresh = pair.start(["a"])
        pair.assert_same_tree(fresh, device.propose([TreeBudget(fresh, NODES, NODES)]).read()[0])


@pytest.mark.parametrize("kind", ["dflash", "peagle"])
@pytest.mark.parametrize("place", PLACES)
@torch.inference_mode()
def test_it_writes_only_the_slots_that_it_asks_for(zoo, place, kind):
    """One wants a single node in a batch of larger trees, and the other has no room for a tree."""
    pair = Pair(zoo, place, {"drafter": kind, "block_size": 5})
    with pair.backend.stepping():
        modest, stunted = pair.start(["a"]), pair.start(["b"])
        asked = {modest: len(modest.tokens) + 1 + pair.device.lookahead(1)}
        asked[stunted] = len(stunted.tokens) + 1
        pair.step({modest: 2, stunted: 1}, stunted=[stunted])
        is_written = ~pair.device._cache.entries[0, 0, 0, :-1, 0].isnan()
    written = set(is_written.nonzero()[:, 0].tolist())
    assert written <= {each.table.slot(i) for each, slots in asked.items() for i in range(slots)}
    assert modest.table.slot(asked[modest] - 1) in written


@pytest.mark.parametrize("place", PLACES)
def test_answers_are_unchanged_through_swaps_between_kinds(zoo, place, monkeypatch):
    monkeypatch.setattr("tgi_eagle.speculate.tuning.DEVICE_TREE_SIZES", ())
    monkeypatch.setattr("tgi_eagle.engine.device_verifier.default_graph_sizes", lambda n: (n,))
    monkeypatch.setattr("tgi_eagle.speculate.tuning.SHARPNESS", 0.1)  # every token gets a node
    target = cuda_target(zoo, "llama", place)
    kinds = ("dspark", "peagle", "medusa", "dflash")
    drafters = [create_drafter(narrow_draft(target, kind), target) for kind in kinds]
    engine = make_engine(target, drafters[0], 4, cuda_graphs=(1,))
    sequence = add(engine, make_request(target, ["a"], 60, sampling=ONLY_ITS_TOKENS))
    for drafter in drafters:
        if drafter is not engine.head.drafter:
            engine.swap_drafter(drafter, "next")
        accepted = sequence.stats.accepted
        for _ in range(2):
            engine.step()
        assert engine.head._ahead is not None and sequence.stats.accepted > accepted
    assert not engine.statistics.eager_steps and not engine.head.failures

    tokens = token_ids(sequence)
    logits = zoo.oracle("llama").run(["a"], tokens[:-1]).logits[-len(tokens) :]
    gaps = logits[:, TOKENS].amax(1) - logits[range(len(tokens)), tokens]
    assert gaps.max() <= (0.06 if place == "gpu" else 0)

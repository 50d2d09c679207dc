"""A broken draft still gives right answers, so its logits are checked directly.

Three computations must agree at every depth of every step: the server's, the trainer's, and a
cache-free one from transformers' parts.
"""

from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import chat_parts
from tests.support.draft_oracle import draft_logits
from tests.support.driving import answer, make_engine, make_request, random_draft, token_ids
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.drafts.eagle3 import Eagle3Network
from tgi_eagle.speculate.eagle3 import Eagle3Drafter
from tgi_eagle.train.features import Features
from tgi_eagle.train.unroll import collate, unroll

DEPTH = 5
CLOSE = {"atol": 5e-4, "rtol": 5e-4}


class GuidedDrafter(Eagle3Drafter):
    """Runs the real draft down the true continuation, behind a decoy, and keeps its logits.

    The trees that it returns are cut short, by a different amount each step, so that the draft
    must catch up on one to `DEPTH` accepted tokens.
    """

    def __init__(self, draft, target, truth):
        super().__init__(draft, target)
        self._truth = truth
        self.logits = {}  # by the root's position, then by depth

    def _children(self, growth, node):
        root, tree = len(growth.context.tokens) - 1, growth.search.expanded
        position = root + tree.depth(node)
        if tree.tokens[node] != self._truth[position]:
            return []
        self.logits.setdefault(root, []).append(growth.outputs[node].logits)
        if tree.depth(node) == DEPTH:
            return []
        return [(self._truth[position + 1] ^ 1, 0.0), (self._truth[position + 1], 0.0)]

    def propose(self, budgets):
        (tree,) = super().propose(budgets)
        cut, kept = type(tree)(tree.tokens[0]), 2 * (len(self.logits) % DEPTH)
        for node in range(1, min(len(tree), 1 + kept)):
            cut.add((0, *tree.paths[node])[-2], tree.tokens[node])
        return [cut]


class Case:
    def __init__(self, zoo, family, images, backend="cpu", **config):
        self.target, self.oracle = zoo.target(family, backend), zoo.oracle(family)
        self.draft = random_draft(self.target, **config)
        parts = chat_parts(images)
        self.request = make_request(self.target, parts, 24)
        generated = token_ids(answer(make_engine(self.target), self.request))
        self.tokens = self.request.prompt.tokens + generated
        self.target_pass = self.oracle.run(parts, generated)

    def served(self, draft=None, **limits):
        drafter = GuidedDrafter(draft or self.draft, self.target, self.tokens)
        engine = make_engine(self.target, drafter, speculate=2 * DEPTH + 2, **limits)
        drafter._cache.entries.fill_(torch.nan)
        answer(engine, self.request)
        assert engine.head.failures == 0
        whole = {root: rows for root, rows in drafter.logits.items() if len(rows) == DEPTH + 1}
        assert len(whole) >= DEPTH
        return {root: torch.stack(rows) for root, rows in whole.items()}

    def trained(self, roots):
        config, prompt, states = self.draft.config, self.request.prompt, self.target_pass.boundaries
        images = torch.tensor([i for placed in prompt.images for i in placed.positions]).long()
        features = Features(
            tokens=torch.tensor(self.tokens),
            rotary_positions=self.target_pass.positions,
            aux=torch.cat([states[boundary] for boundary in config.aux_boundaries], dim=1),
            final=self.target_pass.final[len(prompt.tokens) :],
            image_positions=images,
            image_embeddings=states[0][images],
        )
        # The sample under test comes second, so a leak from its neighbour would show.
        neighbour = replace(features, aux=features.aux.flip(0))
        batch = collate([neighbour, features], config, self.target.decoder.embed)
        head = self.oracle.model.lm_head.weight.detach()[self.draft.token_ids]
        network = Eagle3Network(config, self.draft.tensors, head, ReferenceBackend())
        steps = torch.stack([step.logits for step in unroll(network, batch, DEPTH + 1)])
        return {root: steps[:, len(features.final) + root - len(prompt.tokens)] for root in roots}

    def recomputed(self, roots):
        given = (self.draft, self.oracle, self.target_pass, self.tokens)
        return {root: draft_logits(*given, root, DEPTH) for root in roots}

    def assert_server_agrees_with_trainer(self, draft=None):
        served = self.served(draft)
        torch.testing.assert_close(served, self.trained(served), **CLOSE)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("family", "images", "config"),
    [
        ("llama", 0, {}),
        ("llama", 0, {"fc_norm": False, "norm_output": False, "aux_boundaries": (3, 1)}),
        ("gemma3", 2, {}),
        ("gemma3", 2, {"image_rows": "vision"}),
        ("idefics3", 2, {"image_rows": "vision"}),
        ("qwen2_5_vl", 3, {}),
        ("qwen2_5_vl", 1, {"image_rows": "vision"}),
        ("qwen2_5_vl", 2, {"mrope_section": None}),
    ],
    ids=str,
)
def test_server_trainer_and_recomputation_agree(zoo, family, images, config, backend):
    case = Case(zoo, family, images, backend, **config)
    served = case.served()
    torch.testing.assert_close(served, case.trained(served), **CLOSE)
    torch.testing.assert_close(served, case.recomputed(served), **CLOSE)


def test_a_draft_for_qwen_gets_three_axes(zoo):
    assert random_draft(zoo.target("qwen2_5_vl")).config.mrope_section == (2, 2, 2)


def test_a_stored_head_outranks_the_targets(zoo):
    case = Case(zoo, "llama", 0)
    case.draft.tensors["lm_head.weight"] = torch.randn(len(case.draft.token_ids), 48) / 7
    served = case.served()
    torch.testing.assert_close(served, case.recomputed(served), **CLOSE)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_chunks_that_end_around_an_image_change_no_draft_logit(zoo, family):
    case = Case(zoo, family, 2, image_rows="vision")
    whole, positions = case.served(), case.request.prompt.images[0].positions
    for edge in (positions[0], positions[-1] + 1):
        for budget in (edge - 1, edge, edge + 1):
            torch.testing.assert_close(
                case.served(max_prefill_tokens=budget), whole, atol=0, rtol=0
            )


def test_a_planted_off_by_one_node_position_is_caught(zoo, monkeypatch):
    case = Case(zoo, "llama", 0)

    class ShiftedNodes(StepBuilder):
        def add_nodes(self, table, rotary, *rest):
            super().add_nodes(table, lambda position: rotary(position + 1), *rest)

    monkeypatch.setattr("tgi_eagle.speculate.eagle3.StepBuilder", ShiftedNodes)
    with pytest.raises(AssertionError, match="not close"):
        case.assert_server_agrees_with_trainer()


def test_a_planted_off_by_one_mrope_layout_is_caught(zoo, monkeypatch):
    case = Case(zoo, "qwen2_5_vl", 1)
    monkeypatch.setattr(Eagle3Drafter, "_rotary_layout", lambda _, context: context.prompt.rotary)
    with pytest.raises(AssertionError, match="not close"):
        case.assert_server_agrees_with_trainer()


def test_a_planted_wrong_aux_layer_is_caught(zoo):
    case = Case(zoo, "llama", 0, aux_boundaries=(1, 2, 3))
    wrong = case.draft.config.model_copy(update={"aux_boundaries": (1, 2, 4)})
    with pytest.raises(AssertionError, match="not close"):
        case.assert_server_agrees_with_trainer(replace(case.draft, config=wrong))

"""A draft's logits at every depth, from the server, from the trainer and from the oracle."""

from dataclasses import replace

import torch

from tests.support.block_oracle import block_logits
from tests.support.checkpoints import chat_parts
from tests.support.draft_oracle import draft_logits
from tests.support.driving import answer, make_engine, make_request, random_draft, token_ids
from tgi_eagle.core.tree import Tree
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.eagle.drafter import EagleDrafter
from tgi_eagle.speculate.proposal import Proposal
from tgi_eagle.train.answers import Answers
from tgi_eagle.train.features import Features
from tgi_eagle.train.objective import Objective
from tgi_eagle.train.settings import TrainSettings

DEPTH = 5
CLOSE = {"atol": 5e-4, "rtol": 5e-4}


class GuidedDrafter(EagleDrafter):
    """Runs the real draft down the true continuation, behind a decoy, and keeps its logits.

    The trees that it returns are cut short, by a different amount each step, so that the draft
    must catch up on one to `DEPTH` accepted tokens.
    """

    def __init__(self, draft, target, truth):
        super().__init__(draft, target)
        self._truth = truth
        self.logits = {}  # by the root's position, then by depth

    def _children(self, growth, node):
        root, tree = len(growth.sequence.tokens) - 1, growth.search.expanded
        position = root + tree.depth(node)
        if tree.tokens[node] != self._truth[position]:
            return []
        self.logits.setdefault(root, []).append(growth.guesses[node].logits)
        if tree.depth(node) == DEPTH:
            return []
        return [(self._truth[position + 1] ^ 1, 0.0), (self._truth[position + 1], 0.0)]

    def propose(self, budgets):
        whole = super().propose(budgets)
        kept = min(whole.counts[0], 2 * (len(self.logits) % DEPTH))
        return Proposal(*(tensor[:kept] for tensor in whole.tensors), counts=[kept])


def guided_block_drafter(draft, target, truth, paths=None):
    """The same for a drafter whose trees come from `_block_tree`."""
    drafter = create_drafter(draft, target, paths, quantize=False)
    drafter.logits = {}

    def block_tree(budget, guess):
        root = len(budget.sequence.tokens) - 1
        path = truth[root + 1 : root + min(drafter._depth(budget), DEPTH + 1)]
        drafter.logits[root] = [guess(tuple(path[:depth])) for depth in range(len(path) + 1)]
        tree, parent = Tree(truth[root]), 0
        for token in path[: len(drafter.logits) % DEPTH]:
            tree.add(parent, token ^ 1)
            parent = tree.add(parent, token)
        return tree

    drafter._block_tree = block_tree
    if getattr(draft.config, "parallel_heads", 0):  # its passes must follow the truth too
        drafter._children = lambda growth, node: [
            (truth[len(growth.sequence.tokens) + growth.search.expanded.depth(node)], 0.0)
        ]
    return drafter


class Case:
    def __init__(self, zoo, family, images, backend="cpu", draft=None, oracle=None, **config):
        """`images` is a number of pictures, or the parts of a chat."""
        self.target, self.oracle = zoo.target(family, backend), oracle or zoo.oracle(family)
        self.draft = draft or random_draft(self.target, **config)
        parts = chat_parts(images) if isinstance(images, int) else images
        self.request = make_request(self.target, parts, 24)
        generated = token_ids(answer(make_engine(self.target), self.request))
        self.tokens = self.request.prompt.tokens + generated
        self.target_pass = self.oracle.run(parts, generated)

    def served(self, draft=None, **limits):
        draft = draft or self.draft
        is_plain_eagle = draft.config.kind.startswith("eagle") and not draft.config.parallel_heads
        guided = GuidedDrafter if is_plain_eagle else guided_block_drafter
        drafter = guided(draft, self.target, self.tokens)
        engine = make_engine(self.target, drafter, speculate=2 * DEPTH + 2, **limits)
        drafter._cache.entries.fill_(torch.nan)
        answer(engine, self.request)
        assert engine.head.failures == 0
        whole = {root: rows for root, rows in drafter.logits.items() if len(rows) == DEPTH + 1}
        assert len(whole) >= DEPTH
        return {root: torch.stack(rows) for root, rows in whole.items()}

    def trained(self, roots):
        config, prompt = self.draft.config, self.request.prompt
        states = self.target_pass.residuals
        images = torch.tensor([i for placed in prompt.images for i in placed.positions]).long()
        features = Features(
            tokens=torch.tensor(self.tokens),
            rotary_positions=self.target_pass.positions,
            aux=torch.cat([states[boundary] for boundary in config.aux_layer_ids], dim=1),
            final=self.target_pass.final,
            answer_positions=torch.arange(len(prompt.tokens), len(self.tokens)),
            image_positions=images,
            image_embeddings=states[0][images],
            subject="0",
        )
        # The sample under test comes second, so a leak from its neighbour would show.
        samples = [
            replace(features, aux=features.aux.flip(0), final=features.final.flip(0)),
            features,
        ]
        tensors = self.draft.tensors_with_head(self.target)
        objective = Objective(self.draft, self.target, TrainSettings(unroll_steps=DEPTH + 1))
        logits = {}
        for each in objective.predict(tensors, Answers.of(samples, torch.device("cpu"))):
            # Parallel heads come before the passes of their depth.
            logits.setdefault(each.depth, each.head(each.rows))
        by_depth = torch.stack([logits[depth] for depth in range(DEPTH + 1)])
        first = len(features.answer_positions) - len(prompt.tokens)
        return {root: by_depth[:, first + root] for root in roots}

    def recomputed(self, roots):
        given = (self.draft, self.oracle, self.target_pass, self.tokens)
        recompute = block_logits if isinstance(self.draft.config, DFlashConfig) else draft_logits
        return {root: recompute(*given, root, DEPTH) for root in roots}

    def assert_server_agrees_with_trainer(self, draft=None):
        served = self.served(draft)
        torch.testing.assert_close(served, self.trained(served), **CLOSE)

"""The loss is computed a few rows at a time."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.driving import random_draft
from tests.support.random_features import random_features
from tgi_eagle.train import objective
from tgi_eagle.train.answers import Answers
from tgi_eagle.train.objective import Objective
from tgi_eagle.train.settings import TrainSettings
from tgi_eagle.train.trainer import Trainer

SETTINGS = TrainSettings(train_head=True, mixed_precision=False)
PIECE_ROWS = 7
DRAFTS = [
    {"drafter": "eagle3", "parallel_heads": 1},
    {"drafter": "peagle"},
    {"drafter": "dflash"},
    {"drafter": "dspark"},
    {"drafter": "medusa"},
]


@pytest.fixture
def target(zoo):
    return zoo.target("llama")


@pytest.fixture(params=DRAFTS, ids=lambda shape: shape["drafter"])
def draft(request, target, monkeypatch):
    draft = random_draft(target, **request.param)
    monkeypatch.setitem(objective.PIECE_LOGITS, "cpu", PIECE_ROWS * len(draft.token_ids))
    return draft


def whole_losses(draft, target, tensors, samples):
    """The guesses' and the confidence's, by plain autograd on the logits of all rows."""
    answers = Answers.of(samples, torch.device("cpu"))
    predictions = Objective(draft, target, SETTINGS).predict(tensors, answers)
    head = target.read_head(draft.token_ids).float()
    guessing = confidence = 0
    for each in predictions:
        states, counts = [], []
        for sample in samples:
            positions = sample.answer_positions.tolist()
            for position in positions:
                states.append(sample.final[min(position + each.depth, positions[-1])].float())
                counts.append(all(position + ahead in positions for ahead in range(each.depth + 1)))
        weights = torch.tensor(counts) * SETTINGS.loss_decay**each.depth
        logits, teacher = each.head(each.rows), (torch.stack(states) @ head.T).softmax(1)
        guessing += functional.cross_entropy(logits, teacher, reduction="none") @ weights
        if each.confidence is not None:
            accepted = 1 - (logits.detach().softmax(1) - teacher).abs().sum(1) / 2
            confidence += functional.binary_cross_entropy(
                each.confidence.sigmoid(), accepted, weights, reduction="sum"
            )
    total = sum(SETTINGS.loss_decay**each.depth for each in predictions)
    return guessing / total, confidence / total


def test_pieces_give_the_loss_and_gradients_of_whole_logits(target, draft):
    samples = [
        random_features(target, 40, [range(5, 18), range(20, 40)], seed=1),
        random_features(target, 12, [range(3, 12)], seed=2),
    ]
    tensors = {n: t.float().requires_grad_() for n, t in draft.tensors_with_head(target).items()}
    loss = Objective(draft, target, SETTINGS)(tensors, samples, update=0)
    guessing, confidence = whole_losses(draft, target, tensors, samples)
    torch.testing.assert_close(loss, guessing)
    gradients = torch.autograd.grad(loss, tensors.values())
    expected = torch.autograd.grad(guessing + confidence, tensors.values())
    for name, ours, theirs in zip(tensors, gradients, expected, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm(), name


class Shapes(TorchDispatchMode):
    """Of every tensor that is made, in the backward pass too."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen |= {each.shape for each in tree_leaves(result) if torch.is_tensor(each)}
        return result


def test_no_tensor_holds_a_long_samples_logits(target, draft):
    length, vocabulary = 300, len(draft.token_ids)
    sample = random_features(target, length, [range(10, length)])
    trainer = Trainer(draft, target, replace(SETTINGS, anchors=length))
    with Shapes() as shapes:
        trainer.learn([sample], length, learning_rate=0.01, update=0)
    rows = {shape.numel() // vocabulary for shape in shapes.seen if vocabulary in shape}
    assert PIECE_ROWS in rows
    # The heads' weights have the vocabulary's size too.
    assert max(rows) <= max(target.spec.hidden_size, getattr(draft.config, "markov_rank", 0)) < 100

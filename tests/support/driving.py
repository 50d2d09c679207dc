"""Runs the engine, with drafts whose every guess the test dictates."""

import torch

from tgi_eagle.core.options import default_aux_layer_ids
from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.inputs.chat import Message
from tgi_eagle.train.settings import DraftShape
from tgi_eagle.train.start import draft_config


def make_engine(target, drafter=None, speculate=12, cache_tokens=2048, **limits):
    return Engine(target, drafter, Limits(cache_tokens, 512, speculate if drafter else 0, **limits))


def trained_drafter(zoo, family, paths=None, **shape):
    target = zoo.target(family)
    return create_drafter(load_draft(zoo.trained_draft(family, **shape), target), target, paths)


def make_request(target, parts, max_new_tokens=24, *, ignore_eos=True, sampling=None, **options):
    input_processor = target.input_processor
    prompt = input_processor.encode_chat([Message("user", parts)])
    sampling = SamplingParams(**sampling or {})
    return Request(prompt, max_new_tokens, sampling, ignore_eos=ignore_eos, **options)


def admit(engine, request):
    """Admits a request, and keeps the logits behind each of its tokens in `sequence.logits`."""
    sequence = engine.admit(request)
    sequence.logits, emit = [], sequence.emit

    def recording_emit(logits):
        sequence.logits.append(logits.clone() if isinstance(logits, torch.Tensor) else None)
        return emit(logits)

    sequence.emit = recording_emit
    return sequence


def finish(engine, *sequences):
    for _ in range(2000):
        if all(sequence.finish_reason for sequence in sequences):
            return
        engine.step(sequences)
    raise AssertionError("the engine makes no progress")


def answer(engine, request):
    sequence = admit(engine, request)
    finish(engine, sequence)
    return sequence


def token_ids(sequence):
    return [token.id for token in sequence.answer]


def assert_same_answer(actual, expected):
    """On the cpu backend, everything is equal to the last bit."""
    assert actual.answer == expected.answer
    assert (actual.text, actual.finish_reason) == (expected.text, expected.finish_reason)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


class ScriptedDrafter:
    """Knows the answers, and is right for exactly as many tokens as `depths` says, step by step.

    Each right token has a wrong elder sibling, so accepted paths leave the first branch.
    """

    aux_layer_ids = (1,)
    slot_bytes = 0

    def __init__(self, plain_sequences, depths):
        self._answers = {id(s.request.prompt): s.context.tokens for s in plain_sequences}
        self._depths = iter(depths)

    def allocate(self, slots):
        pass

    def lookahead(self, nodes):
        return 0

    def extend(self, committed):
        pass

    def propose(self, budgets):
        return [self._tree(budget.sequence, budget.nodes) for budget in budgets]

    def _tree(self, context, nodes):
        future = self._answers[id(context.prompt)][len(context.tokens) :]
        depth = next(self._depths)
        tree, parent = Tree(context.tokens[-1]), ROOT
        for level, token in enumerate(future[: min(depth + 1, nodes // 2)]):
            tree.add(parent, token - 1 if token else 1)
            if level < depth:
                parent = tree.add(parent, token)
        return tree


def random_tensors(shapes, seed=1):
    generator = torch.Generator().manual_seed(seed)
    noises = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {n: t * t.shape[1] ** -0.5 if t.ndim == 2 else 1 + 0.2 * t for n, t in noises.items()}


def random_draft(target, drafter="eagle3", **changes):
    """Untrained, with every other token in its vocabulary."""
    ids = torch.arange(1, target.spec.vocab_size, 2)
    aux_layer_ids = default_aux_layer_ids(len(target.spec.layers))
    config = draft_config(target, DraftShape(drafter, len(ids)), aux_layer_ids, 3)
    config = type(config).model_validate(config.model_dump() | {"rope_theta": 50.0} | changes)
    return Draft(config, random_tensors(config.tensor_shapes()), ids)

"""Builds engines and requests, and runs them."""

from dataclasses import replace

import torch

from tgi_eagle.core.options import ModelOptions, default_aux_layer_ids
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.engine.builder import build_engine, open_draft
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.inputs.chat import Message
from tgi_eagle.train.settings import DraftShape
from tgi_eagle.train.start import draft_config


def make_engine(target, drafter=None, speculate=12, cache_tokens=2048, planner=None, **limits):
    """As with a fixed --speculate, but for any drafter."""
    limits = Limits(cache_tokens, 512, speculate if drafter else 0, **limits)
    return Engine(target, drafter, limits, planner)


def served_engine(zoo, family, **options):
    """What users get by default: a planner, lookup, and the draft in 8 bits."""
    options = ModelOptions(str(zoo.folder(family)), draft=str(zoo.trained_draft(family)), **options)
    return build_engine(options, zoo.target(family), open_draft(options, zoo.target(family)))


def trained_drafter(zoo, family, paths=None, **shape):
    target = zoo.target(family)
    return create_drafter(load_draft(zoo.trained_draft(family, **shape), target), target, paths)


def make_request(target, parts, max_new_tokens=24, *, ignore_eos=True, sampling=None, **options):
    input_processor = target.input_processor
    prompt = input_processor.encode_chat([Message("user", parts)])
    sampling = SamplingParams(**sampling or {})
    return Request(prompt, max_new_tokens, sampling, ignore_eos=ignore_eos, **options)


def add(engine, request):
    """Returns the request's sequence, which keeps the logits behind each of its tokens."""
    return engine.sequences[engine.add(replace(request, output_logits=True))]


def finish(engine, *sequences):
    for _ in range(20_000):
        if all(sequence.finish_reason for sequence in sequences):
            engine.kv_cache.check_integrity(engine.sequences.values())
            return
        engine.step()
    raise AssertionError("the engine makes no progress")


def answer(engine, request):
    sequence = add(engine, request)
    finish(engine, sequence)
    return sequence


def token_ids(sequence):
    return [token.id for token in sequence.answer]


def assert_same_answer(actual, expected):
    """On the cpu backend, everything is equal to the last bit."""
    assert actual.answer == expected.answer
    assert (actual.text, actual.finish_reason) == (expected.text, expected.finish_reason)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


def random_tensors(shapes, seed=1):
    generator = torch.Generator().manual_seed(seed)
    noises = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {n: t * t.shape[1] ** -0.5 if t.ndim == 2 else 1 + 0.2 * t for n, t in noises.items()}


def random_draft(target, drafter="eagle3", **changes):
    """Untrained, with every other token in its vocabulary."""
    ids = torch.arange(1, target.spec.vocab_size, 2)
    aux_layer_ids = default_aux_layer_ids(len(target.spec.layers))
    config = draft_config(target, DraftShape(drafter, len(ids)), aux_layer_ids, 3)
    rope = {} if drafter == "medusa" else {"rope_theta": 50.0}
    config = type(config).model_validate(config.model_dump() | rope | changes)
    return Draft(config, random_tensors(config.tensor_shapes()), ids)


def poison_blank_pages(engine, *other_caches):
    """So that reading one shows in an answer, or as a draft's failure."""
    target = engine.kv_cache.target
    target.apply_edits([torch.from_numpy(each) for each in target.take_edits()])  # moves read some
    for page in engine.kv_cache.pool._blank:
        for cache in (target, *other_caches):
            cache.entries[:, :, :, 16 * page : 16 * page + 16] = torch.nan

"""Token choice against transformers' logits processors and the exact distribution."""

import math
from collections import Counter
from dataclasses import replace
from itertools import product, repeat

import pytest
import torch
import transformers

from tests.support.checkpoints import EOS_IDS, chat_parts
from tests.support.driving import (
    add,
    answer,
    assert_same_answer,
    finish,
    make_engine,
    make_request,
    token_ids,
)
from tests.support.scripted import ScriptedDrafter
from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.noise import gumbel_noise
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds.eagle.drafter import EagleDrafter
from tgi_eagle.engine.request import SamplingParams, Watermark
from tgi_eagle.engine.sampling import Sampler

PROCESSORS = {  # in vLLM's order
    "logit_bias": lambda biases: transformers.SequenceBiasLogitsProcessor(
        {(token,): bias for token, bias in biases.items()}
    ),
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}


def expected_logprobs(logits, history, settings):
    scores = logits[None].clone()
    for name, processor in PROCESSORS.items():
        if name in settings:
            scores = processor(settings[name])(torch.tensor([history]), scores)
    return scores[0].log_softmax(0)


def all_logprobs(sampler, logits):
    logprobs = torch.full_like(logits, -torch.inf)
    choice = sampler.choose(logits)
    for token, logprob in choice.top:
        logprobs[token] = logprob
    assert logprobs[choice.token] == choice.logprob
    return logprobs


def assert_frequencies_fit(counts, probabilities):
    """Pearson's statistic stays within four standard deviations of its mean."""
    assert counts.keys() <= probabilities.keys()
    total, freedom = counts.total(), len(probabilities) - 1
    statistic = sum((counts[k] - total * p) ** 2 / (total * p) for k, p in probabilities.items())
    assert statistic < freedom + 4 * math.sqrt(2 * freedom)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_k": 5000},
        {"top_p": 0.3},
        {"top_p": 0.97},  # a nucleus of several hundred
        {"typical_p": 0.4},
        {"min_p": 0.05},
        {"min_p": 1.0},
        {"temperature": 2.0, "min_p": 0.2, "top_k": 500, "top_p": 0.7},
        {"logit_bias": {5: 4.0, 7: -100.0, 999: 9.5}, "repetition_penalty": 1.5},
        {"repetition_penalty": 1.7},
        {
            "repetition_penalty": 1.3,
            "temperature": 1.4,
            "top_k": 90,
            "top_p": 0.9,
            "typical_p": 0.8,
        },
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(settings):
    logits = 2 * torch.randn(1000, generator=torch.Generator().manual_seed(0))
    history = [*logits.topk(3).indices.tolist(), int(logits.argmin()), 5, 5]
    ours = all_logprobs(Sampler(SamplingParams(**settings), history, 1000), logits)
    torch.testing.assert_close(ours, expected_logprobs(logits, history, settings))


@pytest.mark.parametrize(
    ("settings", "penalties"),
    [
        ({"tgi_frequency_penalty": 1.2}, [1.2 * 2 / 6, 1.2 * 4 / 6, 0, 0]),
        ({"frequency_penalty": 0.5}, [1.0, 0.5, 0, 0]),
        ({"presence_penalty": 0.5}, [0.5, 0.5, 0, 0]),
    ],
)
def test_counting_penalties(settings, penalties):
    sampler = Sampler(SamplingParams(**settings), [1, 1, 1], 4)
    for forced in (0, 0, 1):
        sampler.choose(100 * torch.eye(4)[forced])
    expected = (-torch.tensor(penalties)).log_softmax(0)
    torch.testing.assert_close(all_logprobs(sampler, torch.zeros(4)), expected)


def test_a_tiny_temperature_is_greedy():
    choice = Sampler(SamplingParams(temperature=1e-37), [0], 2).choose(torch.tensor([0, 90.0, 3]))
    assert (choice.token, choice.logprob, choice.top) == (1, 0.0, [(1, 0.0)])


def test_noise_depends_on_the_token_and_not_on_its_place():
    ids = torch.tensor([900, 3, 41])
    torch.testing.assert_close(gumbel_noise(5, 9, ids), gumbel_noise(5, 9, torch.arange(1000))[ids])


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_noise_samples_the_softmax(varying):
    logits, ids = torch.linspace(-2, 2, 8), torch.arange(8)
    keys = ((n, 3) if varying == "seed" else (3, n) for n in range(10_000))
    counts = Counter(int((logits + gumbel_noise(*key, ids)).argmax()) for key in keys)
    assert_frequencies_fit(counts, dict(enumerate(logits.softmax(0).tolist())))


def test_speculative_sampling_keeps_the_targets_joint_distribution(zoo):
    target, parts, settings = zoo.target("llama"), ["hi"], {"temperature": 1.5, "top_k": 3}
    exact = {(): 1.0}
    for _ in range(3):
        after = {
            start: expected_logprobs(zoo.oracle("llama").run(parts, start).logits[-1], [], settings)
            for start in exact
        }
        exact = {
            (*start, token): exact[start] * math.exp(after[start][token])
            for start, token in product(exact, range(target.spec.vocab_size))
            if after[start][token] > -math.inf
        }

    drafter = EagleDrafter(load_draft(zoo.trained_draft("llama"), target), target)
    engine = make_engine(target, drafter, speculate=4, cache_tokens=8192)
    request = make_request(target, parts, 3)
    seeded = (SamplingParams(seed=seed, **settings) for seed in range(1500))
    sequences = [add(engine, replace(request, sampling=sampling)) for sampling in seeded]
    finish(engine, *sequences)
    assert 100 < sum(sequence.stats.accepted for sequence in sequences) < 1400
    assert_frequencies_fit(Counter(tuple(token_ids(sequence)) for sequence in sequences), exact)


@pytest.mark.parametrize(("gamma", "delta"), [(0.5, 2.0), (0.25, 5.0)])
def test_the_watermark_is_that_of_transformers_with_a_draft_too(zoo, gamma, delta):
    target, oracle, parts = zoo.target("llama"), zoo.oracle("llama"), ["Mark this."]
    sampling = {"watermark": Watermark(gamma, delta)}
    request = make_request(target, parts, 40, ignore_eos=False, sampling=sampling)
    plain = answer(make_engine(target), request)
    config = transformers.WatermarkingConfig(greenlist_ratio=gamma, bias=delta)
    assert token_ids(plain) == oracle.greedy(parts, 40, watermarking_config=config)
    assert token_ids(plain) != oracle.greedy(parts, 40)
    assert_same_answer(
        answer(make_engine(target, ScriptedDrafter([plain], repeat(4))), request), plain
    )


def test_bias_and_min_tokens_are_those_of_transformers_with_a_draft_too(zoo):
    target, oracle, parts = zoo.target("llama"), zoo.oracle("llama"), chat_parts(0)
    biases = {EOS_IDS[0]: 100.0, oracle.greedy(parts, 1)[0]: -100.0}
    request = make_request(
        target, parts, 40, ignore_eos=False, min_tokens=9, sampling={"logit_bias": biases}
    )
    plain = answer(make_engine(target), request)
    theirs = {(token,): bias for token, bias in biases.items()}
    assert token_ids(plain) == oracle.greedy(parts, 40, sequence_bias=theirs, min_new_tokens=9)
    assert len(plain.answer) == 10
    speculated = answer(make_engine(target, ScriptedDrafter([plain], repeat(4))), request)
    assert speculated.stats.accepted > 5
    assert_same_answer(speculated, plain)


def test_the_repetition_penalty_over_a_whole_answer(zoo):
    target, parts = zoo.target("llama"), chat_parts(0)
    request = make_request(
        target, parts, 40, ignore_eos=False, sampling={"repetition_penalty": 1.6}
    )
    ours = token_ids(answer(make_engine(target), request))
    assert ours == zoo.oracle("llama").greedy(parts, 40, repetition_penalty=1.6)
    assert ours != zoo.oracle("llama").greedy(parts, 40)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": math.nan},
        {"top_p": 1.5},
        {"typical_p": -1},
        {"min_p": 1.5},
        {"repetition_penalty": math.inf},
        {"tgi_frequency_penalty": math.nan},
        {"seed": 2**64},
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(RequestError, match=next(iter(settings)).removeprefix("tgi_")):
        SamplingParams(**settings)

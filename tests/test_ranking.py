"""Top-k and Gumbel noise, compiled or not, against PyTorch's softmax and the noise as stated."""

import math

import pytest
import torch

from tgi_eagle.backends.cpu import CpuBackend, library
from tgi_eagle.core.noise import gumbel_noise
from tgi_eagle.core.ranking import LogitsOps
from tgi_eagle.engine.request import SamplingParams
from tgi_eagle.engine.sampling import Sampler


@pytest.fixture(params=["pytorch", *library.instruction_sets()])
def logits_ops(request):
    torch.manual_seed(0)
    return LogitsOps() if request.param == "pytorch" else CpuBackend(request.param, 1).logits_ops


@pytest.mark.parametrize("size", [1, 7, 256, 1001, 49280])
@pytest.mark.parametrize(("count", "temperature"), [(1, 1.0), (8, 0.55), (300, 3.0), (600, 1.0)])
def test_the_top_k_and_their_logprobs(logits_ops, size, count, temperature):
    logits = torch.randn(size) * 5
    indices, logprobs = zip(*logits_ops.top_k_logprobs(logits, count, temperature), strict=True)
    expected = (logits.double() / temperature).log_softmax(0).topk(min(count, size))
    assert list(indices) == expected.indices.tolist()
    assert logprobs == pytest.approx(expected.values.tolist(), abs=2e-5)


def test_the_first_of_equals_wins_and_masked_tokens_are_left_out(logits_ops):
    logits = torch.full((1000,), -math.inf)
    logits[[300, 301, 999]] = 2.0
    assert logits_ops.top_k_logprobs(logits, 1) == [(300, pytest.approx(-math.log(3)))]
    assert {index for index, _ in logits_ops.top_k_logprobs(logits, 5)} == {300, 301, 999}


@pytest.mark.parametrize("place", [0, 500, 1000])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_logits_that_are_not_finite_give_no_token(logits_ops, place, fault):
    logits = torch.randn(1001).index_fill(0, torch.tensor(place), fault)
    assert logits_ops.top_k_logprobs(logits, 3) == []
    assert logits_ops.top_k_logprobs(logits_ops.add_gumbel_noise(logits, 0.8, 1, 2, None), 3) == []
    assert logits_ops.top_k_logprobs(torch.full((1001,), -math.inf), 3) == []


@pytest.mark.parametrize("seed", [0, 2**63, 2**64 - 1])
def test_the_noise_depends_on_the_token_and_not_on_its_place(logits_ops, seed):
    logits, ids = torch.randn(200_001), torch.arange(200_001)
    whole = logits_ops.add_gumbel_noise(logits, 0.8, seed, 77, None)
    expected = (logits - logits.max()) / 0.8 + gumbel_noise(seed, 77, ids)
    torch.testing.assert_close(whole, expected, atol=1e-5, rtol=0)
    some = torch.cat([logits.argmax()[None], torch.randperm(len(ids))[:100]])
    torch.testing.assert_close(
        logits_ops.add_gumbel_noise(logits[some], 0.8, seed, 77, some), whole[some]
    )


@pytest.mark.parametrize("temperature", [0.8, 1e39])
def test_a_sample_has_the_logprob_that_the_top_tokens_give_it(logits_ops, temperature):
    sampler = Sampler(SamplingParams(temperature=temperature), [0], 21, logits_ops=logits_ops)
    for logits in torch.randn(200, 21):
        token, logprob, top = sampler.choose(logits)
        assert logprob == dict(top)[token]
        assert logprob == pytest.approx(
            float((logits / temperature).log_softmax(0)[token]), abs=1e-5
        )

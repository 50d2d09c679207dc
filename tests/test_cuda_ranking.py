"""The kernels' noise and a draft's likeliest children, against PyTorch and the noise as stated."""

import math

import pytest
import torch

from tests.support.gpu import PLACES
from tgi_eagle.core.noise import gumbel_noise, seed_key

ranking = pytest.importorskip("tgi_eagle.backends.cuda.kernels.ranking", exc_type=ImportError)

SHARPNESS = 1.8
SEEDS, POSITIONS, OFFSET = [0, 2**64 - 1, 2**63], [5, 70_000, 0], 3


def top_children(place, logits, token_ids, temperatures, count, sharpness=SHARPNESS):
    batch = len(temperatures)
    tensors = (
        logits,
        token_ids,
        torch.tensor([seed_key(seed) for seed in SEEDS[:batch]]),
        torch.tensor(temperatures, dtype=torch.float64),
        torch.tensor(POSITIONS[:batch]),
    )
    on_device = (tensor.cuda() if place == "gpu" else tensor for tensor in tensors)
    return [part.cpu() for part in ranking.top_children(*on_device, OFFSET, count, sharpness)]


def expected_children(logits, token_ids, temperatures, count, sharpness=SHARPNESS):
    scores = logits.double().unflatten(0, (len(temperatures), -1)).clone()
    for own, temperature, seed, position in zip(
        scores, temperatures, SEEDS, POSITIONS, strict=False
    ):
        if temperature:
            noise = gumbel_noise(seed, position + OFFSET, token_ids)
            own.copy_((own - own.amax(1, keepdim=True)) / temperature + noise)
    logprobs = (scores.flatten(0, 1) * sharpness).log_softmax(1)
    ranked, order = logprobs.sort(descending=True, stable=True)
    return [ranked[:, :count].float(), token_ids[order[:, :count]]]


@pytest.mark.parametrize(
    ("vocab_size", "frontier", "count", "dtype"),
    [(8, 1, 8, torch.float32), (300, 4, 3, torch.float16), (8195, 2, 8, torch.float16)],
    ids=str,
)
@pytest.mark.parametrize("place", PLACES)
def test_the_children_are_the_likeliest_under_the_noise(place, vocab_size, frontier, count, dtype):
    torch.manual_seed(0)
    logits = (3 * torch.randn(3 * frontier, vocab_size)).bfloat16().to(dtype)  # with ties
    logits[0, -1] = logits[0].max()
    case = logits, torch.randperm(262_144)[:vocab_size], [0.0, 0.7, 1e-20], count
    logprobs, tokens = top_children(place, *case)
    expected_logprobs, expected_tokens = expected_children(*case)
    torch.testing.assert_close(logprobs, expected_logprobs, atol=2e-5, rtol=1e-5)
    assert tokens.tolist() == expected_tokens.tolist()


@pytest.mark.parametrize("place", PLACES)
def test_the_noise_is_as_stated_from_the_luckiest_token_to_the_unluckiest(place):
    noise = gumbel_noise(SEEDS[0], POSITIONS[0] + OFFSET, torch.arange(1 << 20))
    token_ids = noise.argsort(descending=True)[[0, 1, 30, 1000, 30_000, 500_000, -1000, -1]]
    case = torch.zeros(1, 8), token_ids, [1.0], 8, 1.0
    torch.testing.assert_close(
        top_children(place, *case), expected_children(*case), atol=4e-6, rtol=0
    )


@pytest.mark.parametrize("vocab_size", [20, 4099])
@pytest.mark.parametrize("place", PLACES)
def test_rows_that_are_not_finite_give_nan_and_valid_tokens(place, vocab_size):
    torch.manual_seed(0)
    logits, token_ids = torch.randn(4, vocab_size), 7 + torch.arange(vocab_size)
    logits[0, -1], logits[1, 3], logits[2] = math.nan, math.inf, -math.inf
    logits[3, :-2] = -math.inf
    logprobs, tokens = top_children(place, logits, token_ids, [0.0, 0.8], 4)
    assert logprobs[:3].isnan().all()
    assert all(len(set(row) & set(token_ids.tolist())) == 4 for row in tokens.tolist())
    expected = expected_children(logits, token_ids, [0.0, 0.8], 2)
    torch.testing.assert_close([logprobs[3, :2], tokens[3, :2]], [part[3] for part in expected])
    assert (logprobs[3, 2:] <= -1e30).all()

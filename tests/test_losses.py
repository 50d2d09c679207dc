"""The losses state their own gradients, so autograd on their definitions is the oracle."""

import pytest
import torch
from torch.nn import functional

from tgi_eagle.train.losses import LOSSES


def cross_entropy(logits, teacher):
    return functional.cross_entropy(logits, teacher, reduction="none")


def acceptance(logits, teacher):
    logprobs = logits.log_softmax(1)
    overlap = torch.minimum(logprobs.exp(), teacher).sum(1)
    divergence = functional.kl_div(logprobs, teacher, reduction="none").sum(1)
    return torch.lerp(1 - overlap, divergence, (-3 * overlap.detach()).exp())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "definition"), [("cross-entropy", cross_entropy), ("acceptance", acceptance)]
)
def test_a_loss_and_its_gradient_follow_the_definition(name, definition, device):
    generator = torch.Generator().manual_seed(0)
    start, change = (3 * torch.randn(2, 301, 1000, generator=generator)).to(device)
    teacher = (start + change / 2).softmax(1)
    teacher[0] = functional.one_hot(torch.tensor(7), 1000)  # zeros must not give NaN
    weights = torch.rand(301, generator=generator).to(device)
    results = []
    for measure in (LOSSES[name], definition):
        logits = start.clone().requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            losses = measure(logits, teacher)
        (losses * weights).sum().backward()
        results.append((losses, logits.grad))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)

"""Samples to learn from that no target has to compute."""

import torch

from tgi_eagle.train.features import Features


def random_features(target, length, answers, image=range(0), seed=0):
    """`answers` are ranges of positions. It has three aux layers."""
    generator, width = torch.Generator().manual_seed(seed), target.spec.hidden_size
    positions = torch.arange(length).repeat(3, 1)
    positions[1:, image] -= 1
    return Features(
        tokens=torch.randint(target.spec.vocab_size, (length,), generator=generator),
        rotary_positions=positions,
        answer_positions=torch.tensor([position for each in answers for position in each]),
        image_positions=torch.tensor(image, dtype=torch.int64),
        image_embeddings=torch.randn(len(image), width, generator=generator).bfloat16(),
        aux=torch.randn(length, 3 * width, generator=generator).bfloat16(),
        final=torch.randn(length, width, generator=generator).bfloat16(),
        subject=f"{seed:x}",
    )

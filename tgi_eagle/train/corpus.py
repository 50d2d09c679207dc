"""The captured answers that a run learns from, kept on disk and read a batch at a time."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tgi_eagle.train.features import Features

_SUBJECTS_PER_HELD_OUT = 30


@dataclass(frozen=True)
class Sample:
    path: Path
    subject: str  # samples about the same pictures share it
    answer: list[int]


def index_samples(files: Iterable[tuple[Path, str]]) -> list[Sample]:
    """The (path, subject) pairs that have been captured and have an answer to learn from."""
    samples = []
    for path, subject in files:
        if path.exists() and len((features := Features.load(path)).final):
            samples.append(
                Sample(path, subject, features.tokens[features.prompt_length :].tolist())
            )
    return samples


def split(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Training and validation samples, with no subject in both."""
    subjects = sorted({sample.subject for sample in samples})  # hashes, so in no telling order
    held_out = set(subjects[1::_SUBJECTS_PER_HELD_OUT])
    training = [sample for sample in samples if sample.subject not in held_out]
    return training, [sample for sample in samples if sample.subject in held_out]


def likeliest_tokens(samples: Sequence[Sample], vocab_size: int, count: int) -> Tensor:
    """The ids `[count]`, ascending, of the tokens that most answers use.

    Ties go to lower ids, which tokenizers tend to give to commoner tokens.
    """
    used = torch.tensor([token for sample in samples for token in set(sample.answer)])
    order = used.bincount(minlength=vocab_size).argsort(descending=True, stable=True)
    return order[:count].sort().values


def batches(samples: Sequence[Sample], tokens: int, seed: str) -> list[list[Sample]]:
    """One shuffled pass, in batches that each reach `tokens` answer tokens."""
    result: list[list[Sample]] = []
    size = tokens
    for sample in random.Random(seed).sample(samples, len(samples)):
        if size >= tokens:
            result.append([])
            size = 0
        result[-1].append(sample)
        size += len(sample.answer)
    return result


def load(batch: Sequence[Sample]) -> list[Features]:
    return [Features.load(sample.path) for sample in batch]

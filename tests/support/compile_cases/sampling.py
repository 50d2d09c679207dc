import torch

from tests.support.compile_cases import meta
from tgi_eagle.backends.cuda.kernels.sampling import SETTINGS, sample


def _launch(vocab_size):
    logits, numbers = meta(16, vocab_size, dtype=torch.float32), meta(16, dtype=torch.long)
    settings = meta(2, SETTINGS, dtype=torch.long)
    sample(logits, numbers, numbers, numbers, numbers, settings, numbers)


def usual():
    _launch(262_208)


def wide():
    for vocab_size in (300, 49_280, 50_257, 128_256, 152_064, 262_208):
        _launch(vocab_size)

import torch

from tests.support.compile_cases import meta
from tgi_eagle.backends.cuda.kernels.ranking import top_children


def _launch(vocab_size, dtype):
    logits, token_ids = meta(8, vocab_size, dtype=dtype), meta(vocab_size, dtype=torch.long)
    numbers = meta(2, dtype=torch.long)
    top_children(logits, token_ids, numbers, numbers.double(), numbers, 1, 8, 1.8)


def usual():
    _launch(32_000, torch.bfloat16)


def wide():
    usual()
    _launch(262_208, torch.float32)
    _launch(50_257, torch.float16)
    _launch(300, torch.float16)

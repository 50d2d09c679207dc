"""Variable-length flash attention against PyTorch's attention under a mask."""

import pytest
import torch
from torch.nn import functional

from tests.support.gpu import PLACES, cuda_backend


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [12, 64])
@pytest.mark.parametrize("place", PLACES)
def test_each_sequence_sees_its_own_keys(place, head_dim, causal, window):
    backend = cuda_backend(place, torch.float16)
    from tgi_eagle.backends.cuda.flash import varlen_attention

    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(14, 6, head_dim), torch.randn(2, 29, 2, head_dim)
    attended = varlen_attention(
        *(backend.upload(part).half() for part in (queries, keys, values)),
        backend.indices([0, 9, 14]).int(),
        backend.indices([0, 9, 29]).int(),
        9,
        20,
        scale=0.2,
        causal=causal,
        window=window,
    )

    query, key = torch.tensor([*range(9), *range(24, 29)])[:, None], torch.arange(29)
    mask = ((query < 9) == (key < 9)) & (key > query - (window or 99))
    expected = functional.scaled_dot_product_attention(
        *(part.transpose(0, 1) for part in (queries, keys, values)),
        attn_mask=mask & (key <= query) if causal else mask,
        scale=0.2,
        enable_gqa=True,
    )
    torch.testing.assert_close(attended.float().cpu(), expected.transpose(0, 1), atol=1e-2, rtol=0)

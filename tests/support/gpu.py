"""The cuda backend on a real GPU, or its logic on the CPU, with doubles for what needs hardware."""

import sys
from itertools import pairwise
from types import ModuleType

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tgi_eagle.core.options import ModelOptions
from tgi_eagle.loading.target import load_target

PLACES = [
    pytest.param("cpu", marks=pytest.mark.interpreted),
    pytest.param("gpu", marks=pytest.mark.gpu),
]
_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique"}
_READS |= {"__bool__", "__int__", "__float__", "__index__"}


class HostReads(TorchFunctionMode):
    """Counts the calls by our code that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1).f_code
        is_mask = function.__name__ == "__getitem__" and getattr(args[1], "dtype", 0) == torch.bool
        if (function.__name__ in _READS or is_mask) and "/tgi_eagle/" in caller.co_filename:
            self.calls.append(f"{caller.co_name}: {function.__name__}")
        return function(*args, **kwargs or {})


class Recorder:
    """Keeps a CUDA graph's rules: no reading back, and outputs that the next replay overwrites."""

    def __init__(self):
        self.graphs = self.replays = 0
        self._last_outputs = ()

    def __call__(self, work):
        self.graphs += 1

        def replay():
            self.replays += 1
            for output in self._last_outputs:
                output.fill_(torch.nan)
            with HostReads() as reads:
                self._last_outputs = tuple(output.clone() for output in work())
            assert not reads.calls
            return self._last_outputs

        return replay


def cuda_backend(place, dtype=None):
    pytest.importorskip("triton")
    from tgi_eagle.backends.cuda import CudaBackend, open_gpu

    if place == "gpu":
        name = str(dtype or torch.float16).removeprefix("torch.")
        return open_gpu(ModelOptions(dtype=name))
    backend = CudaBackend(torch.device("cpu"), dtype or torch.float32, Recorder)
    backend.free_memory, backend.peak_scratch = lambda: 1 << 26, lambda: 0
    return backend


def cuda_target(zoo, family, place, dtype=None, **options):
    backend = cuda_backend(place, dtype)
    backend.flash_rows = 20
    return load_target(ModelOptions(str(zoo.folder(family)), **options), backend)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    """The signature and the documented constraints of flash-attn 2.8, in plain PyTorch."""
    flash_attn_varlen_func.calls += 1
    assert (dropout_p, softcap, alibi_slopes, return_attn_probs, block_table) == (
        0,
        0,
        None,
        False,
        None,
    )
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1
    for bounds, most, rows in ((cu_seqlens_q, max_seqlen_q, q), (cu_seqlens_k, max_seqlen_k, k)):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous() and type(most) is int
        assert (bounds[0], bounds[-1], bounds.diff().max()) == (0, len(rows), most)

    out, group = torch.empty_like(q), q.shape[1] // k.shape[1]
    spans = (pairwise(bounds.tolist()) for bounds in (cu_seqlens_q, cu_seqlens_k))
    for own, seen in ((slice(*a), slice(*b)) for a, b in zip(*spans, strict=True)):
        keys, values = (part[seen].float().repeat_interleave(group, 1) for part in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[own].float(), keys) * (
            softmax_scale or q.shape[2] ** -0.5
        )
        # Masks align at the bottom right, and a window's bounds are inclusive.
        behind = torch.arange(len(keys))[-scores.shape[1] :, None] - torch.arange(len(keys))
        left, right = window_size[0], 0 if causal else window_size[1]
        hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
        out[own] = torch.einsum(
            "hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), values
        )
    return out


def install_flash_attn_double(monkeypatch):
    module = ModuleType("flash_attn")
    module.flash_attn_varlen_func = flash_attn_varlen_func
    flash_attn_varlen_func.calls = 0
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    return flash_attn_varlen_func

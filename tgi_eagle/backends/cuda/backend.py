"""The operations of the cuda backend. None of them waits for the GPU."""

import gc
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import (
    Activation,
    Attention,
    AttentionSpec,
    Backend,
    EncoderAttention,
    Linear,
    Norm,
    Projection,
    Rotation,
)
from tgi_eagle.backends.cuda import flash
from tgi_eagle.backends.cuda.encoder_attention import VarlenAttention
from tgi_eagle.backends.cuda.flash import Prefill
from tgi_eagle.backends.cuda.graphs import CudaRecorder, Recorder
from tgi_eagle.backends.cuda.kernels import attention as kernel
from tgi_eagle.backends.cuda.streams import CudaSideStream
from tgi_eagle.backends.reference import Product, activated, affine, gated, split_heads
from tgi_eagle.backends.weight_types import DenseWeight, Weight, kernel_for
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.ranks import local_device
from tgi_eagle.core.step import Chain, Step

logger = logging.getLogger(__name__)

_DTYPES = {None: torch.bfloat16, "bfloat16": torch.bfloat16, "float16": torch.float16}


def open_gpu(options: ModelOptions) -> "CudaBackend":
    if options.dtype not in _DTYPES:
        raise SetupError(f"on a GPU, --dtype is bfloat16 or float16, not {options.dtype}")
    device = local_device("cuda")
    backend = CudaBackend(
        device,
        _DTYPES[options.dtype],
        recorder=CudaRecorder,
        memory_fraction=options.cuda_memory_fraction,
    )
    # cuDNN builds a plan for each new shape, which stalls every stream at each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    kernel = "flash-attn" if backend.varlen else "PyTorch's flash kernel"
    logger.info(
        "Running on %s in %s, with %s", torch.cuda.get_device_name(device), backend.dtype, kernel
    )
    return backend


class CudaBackend(Backend):
    name = "cuda"
    is_async = True
    flash_rows = 65  # a shorter chunk goes to our kernel, as the largest tree does

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        recorder: Callable[[], Recorder],
        memory_fraction: float = 1.0,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.threads = torch.get_num_threads()
        self.varlen = flash.find_flash_attn()
        self.create_recorder = recorder
        self._memory_fraction = memory_fraction
        if device.type == "cuda":
            self.side_stream = CudaSideStream(device)

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)

    def linear(self, projection: Projection, activation: Activation | None = None) -> Linear:
        return self._layer(activated(self._product(projection), activation))

    def gated_linear(self, gate_up: Projection, activation: Activation) -> Linear:
        return self._layer(gated(self._product(gate_up), activation))

    def norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        weight, eps, bias = norm
        if bias is None:
            normed = functional.rms_norm(rows.float(), weight.shape, weight, eps)
        else:
            normed = functional.layer_norm(rows.float(), weight.shape, weight, bias, eps)
        return (normed if residual is None else normed + residual).to(self.dtype)

    def attention(self, step: Step, cache: KVCache, query_rows: Tensor | None = None) -> Attention:
        chains = self._long_chains(step) if query_rows is None else []
        prefill = Prefill(step, chains, self.varlen, self.indices) if chains else None
        return _Attention(step, cache, query_rows, prefill)

    def encoder_attention(self, rows: int, heads: int, head_dim: int) -> EncoderAttention:
        return VarlenAttention(rows, heads, head_dim, self.upload)

    def stepping(self) -> AbstractContextManager[None]:
        """Each thread has its own current device, which is where Triton launches."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def free_memory(self) -> int:
        gc.collect()  # a dropped cache and its graphs refer to each other
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        return int(free - (1 - self._memory_fraction) * total)

    def peak_scratch(self) -> int:
        scratch = torch.cuda.max_memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return scratch - torch.cuda.memory_allocated(self.device)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _long_chains(self, step: Step) -> list[Chain]:
        return [chain for chain in step.chains if chain.rows >= self.flash_rows]

    def _product(self, projection: Projection) -> Product:
        prepare = kernel_for(projection.weight, _PRODUCTS, self.name)
        return prepare(projection.weight, projection, self)

    def _layer(self, product: Product) -> Linear:
        def apply(
            rows: Tensor,
            norm: Norm | None = None,
            residual: Tensor | None = None,
            lora_rows: Tensor | None = None,
        ) -> Tensor:
            result = product(rows if norm is None else self.norm(rows, norm), lora_rows)
            return result if residual is None else result.add_(residual)

        return apply


def _dense_product(weight: DenseWeight, projection: Projection, backend: Backend) -> Product:
    return affine(weight.values.to(backend.device, backend.dtype), projection)


# The kernel table: the types of weight that this backend multiplies by.
_PRODUCTS: dict[type[Weight], Callable[[Any, Projection, Backend], Product]] = {
    DenseWeight: _dense_product,
}


class _Attention:
    def __init__(
        self, step: Step, cache: KVCache, query_rows: Tensor | None, prefill: Prefill | None
    ) -> None:
        self._step, self._cache, self._query_rows, self._prefill = step, cache, query_rows, prefill
        self._metadata = kernel.QueryMetadata.of(step, query_rows)
        self._other_metadata = (
            kernel.QueryMetadata.of(step, prefill.other_rows) if prefill else None
        )

    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        step, cache, prefill = self._step, self._cache, self._prefill
        queries, keys, values = (part.to(qkv.dtype) for part in split_heads(qkv, spec, rotation))
        cache.write(layer, step.slots, keys, values)
        if prefill is None or self._other_metadata is None or not prefill.serves(spec):
            queries = queries if self._query_rows is None else queries[self._query_rows]
            return kernel.paged_attention(
                queries, self._metadata, step, cache, layer, spec
            ).flatten(1)

        attended = torch.empty_like(queries)
        attended[prefill.rows] = prefill(queries[prefill.rows], cache, layer, spec)
        if len(rows := prefill.other_rows):
            metadata = self._other_metadata
            attended[rows] = kernel.paged_attention(
                queries[rows], metadata, step, cache, layer, spec
            )
        return attended.flatten(1)

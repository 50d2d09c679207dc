"""The operations of the cuda backend. None of them waits for the GPU."""

import gc
import logging
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.backends.base import (
    Activation,
    Attention,
    Backend,
    EncoderAttention,
    Linear,
    Norm,
    Projection,
)
from tgi_eagle.backends.cuda import flash
from tgi_eagle.backends.cuda.attention import StepAttention
from tgi_eagle.backends.cuda.encoder_attention import VarlenAttention
from tgi_eagle.backends.cuda.kernels import norm as norms
from tgi_eagle.backends.cuda.kernels.activation import gate
from tgi_eagle.backends.cuda.recorder import CudaRecorder, Recorder
from tgi_eagle.backends.cuda.scaled import ScaledProduct
from tgi_eagle.backends.cuda.streams import CudaSideStream, StepStream
from tgi_eagle.backends.reference import Product, activated, affine
from tgi_eagle.backends.scaled_weights import Fp8Weight, Int4Weight, ScaledInt8Weight, ScaledWeight
from tgi_eagle.backends.weight_types import DenseWeight, Weight, kernel_for
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.ranks import local_device
from tgi_eagle.core.step import Step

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
    backend.multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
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
    fuses_add_norm = True
    multiprocessors = 0  # of the GPU; attention and scaled products are split to fill them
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
        self.warm_variants: set[Hashable] = set()  # of scaled products
        self._memory_fraction = memory_fraction
        if device.type == "cuda":
            self.side_stream = CudaSideStream(device)
            self._step_stream = StepStream(device)

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)

    def linear(self, projection: Projection, activation: Activation | None = None) -> Linear:
        weight, product = projection.weight, self._product(projection)
        layer = self._layer(activated(product, activation))
        if isinstance(weight, ScaledWeight) and weight.input_ids is None:
            assert isinstance(product, ScaledProduct)
            return _ReadableLinear(layer, product.weights_of)
        return layer

    def gated_linear(self, gate_up: Projection, activation: Activation) -> Linear:
        both = self._product(gate_up)
        return self._layer(lambda rows, lora_rows: gate(both(rows, lora_rows), activation))

    def norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return norms.norm(rows, norm, residual, self.dtype)

    def add_norm(
        self, rows: Tensor, residual: Tensor, before: Norm | None, after: Norm
    ) -> tuple[Tensor, Tensor]:
        return norms.add_norm(rows, residual, before, after, self.dtype)

    def attention(self, step: Step, cache: KVCache, query_rows: Tensor | None = None) -> Attention:
        return StepAttention(
            step,
            cache,
            query_rows,
            upload=self.upload,
            multiprocessors=self.multiprocessors,
            flash_rows=self.flash_rows,
            use_flash_attn=self.varlen is not None,
        )

    def encoder_attention(self, rows: int, heads: int, head_dim: int) -> EncoderAttention:
        return VarlenAttention(rows, heads, head_dim, self.upload)

    def stepping(self) -> AbstractContextManager[None]:
        return self._step_stream.entered() if self.device.type == "cuda" else nullcontext()

    def free_memory(self) -> int:
        gc.collect()  # a cycle may still hold a dropped cache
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


@dataclass(frozen=True)
class _ReadableLinear:
    """As a tied head it is the embeddings too, so that those take no memory of their own."""

    layer: Linear
    weights_of: Callable[[Tensor], Tensor]

    def __call__(
        self,
        rows: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        lora_rows: Tensor | None = None,
    ) -> Tensor:
        return self.layer(rows, norm, residual, lora_rows)


def _dense_product(weight: DenseWeight, projection: Projection, backend: Backend) -> Product:
    return affine(weight.values.to(backend.device, backend.dtype), projection)


def _scaled_product(weight: ScaledWeight, projection: Projection, backend: CudaBackend) -> Product:
    """Warmed up here, since start-up's steps need not have every number of rows that follows."""
    product = ScaledProduct(
        weight, projection, backend.device, backend.dtype, backend.multiprocessors
    )
    if product.variant not in backend.warm_variants:
        product.warm_up()
        backend.warm_variants.add(product.variant)
    return product


# The kernel table: the types of weight that this backend multiplies by.
_PRODUCTS: dict[type[Weight], Callable[[Any, Projection, CudaBackend], Product]] = {
    DenseWeight: _dense_product,
    Int4Weight: _scaled_product,
    ScaledInt8Weight: _scaled_product,
    Fp8Weight: _scaled_product,
}

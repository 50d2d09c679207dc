"""The backend for NVIDIA GPUs: PyTorch's dense products, flash attention and Triton kernels."""

from tgi_eagle.backends.cuda.backend import CudaBackend, open_gpu

__all__ = ["CudaBackend", "open_gpu"]

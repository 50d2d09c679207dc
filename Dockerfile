# The server for NVIDIA GPUs. PyTorch's wheels bring the CUDA libraries, and the host the driver:
# 580 or newer for CUDA 13, and 525 or newer for CUDA 12.
FROM python:3.12-slim

# Triton compiles a small launcher when it first runs, so the compiler stays in the image.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# The package index of another build of PyTorch, such as the CPU-only one, or one for CUDA 12.
ARG TORCH_INDEX_URL=
RUN [ -z "$TORCH_INDEX_URL" ] \
    || pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX_URL" torch

COPY . /source
RUN pip install --no-cache-dir /source && rm -rf /source

RUN useradd --create-home --uid 1000 server && install --directory --owner server /data
USER server
ENV HF_HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility PORT=3000
VOLUME /data
EXPOSE 3000
HEALTHCHECK --start-period=30m CMD python -c \
    "import os, urllib.request as r; r.urlopen(f'http://127.0.0.1:{os.environ[\"PORT\"]}/health')"
ENTRYPOINT ["tgi-eagle", "serve", "--hostname", "0.0.0.0"]

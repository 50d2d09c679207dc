"""Qwen2.5-VL's tower: pictures of any size, with RoPE on two axes and attention in windows.

A cell is a square of patches that the merger makes into one placeholder. The image processor lists
patches cell by cell, and the layers see the cells window by window.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.backends.base import Projection, Rotation
from tgi_eagle.layers.rotary import plain_frequencies
from tgi_eagle.towers.encoder import Encoder, EncoderLayer, Sliced
from tgi_eagle.towers.loader import TowerLoader, head_dim, read_activation

_EPS = 1e-6


class Qwen25Tower:
    def __init__(self, loader: TowerLoader, config: Any) -> None:
        backend, width, patch = loader.backend, config.hidden_size, config.patch_size
        self._backend = backend
        self._merge: int = config.spatial_merge_size  # a cell's side, in patches
        self._window: int = config.window_size // self._merge // patch  # its side, in cells
        if self._window < 1:
            raise ValueError(f"window_size {config.window_size} is smaller than a merged patch")
        self._frequencies = plain_frequencies(
            config.rope_parameters["rope_theta"], head_dim(width, config.num_heads) // 2
        )
        kernel = (config.in_channels, config.temporal_patch_size, patch, patch)
        self._patch_embedding = backend.linear(
            loader.outer("tower.patch_embed.proj", width, *kernel, has_bias=False)
        )
        layers = [_layer(loader, config, index) for index in range(config.depth)]
        self._encoder = Encoder(backend, layers, config.num_heads)
        merged, outputs = width * self._merge**2, config.out_hidden_size
        self._merger_norm = loader.rms_norm("tower.merger.ln_q", width, _EPS)
        self._merger_up = backend.linear(loader.outer("tower.merger.mlp.0", merged, merged), "gelu")
        self._merger_down = backend.linear(loader.outer("tower.merger.mlp.2", outputs, merged))

    def __call__(self, patches: Tensor, grid: tuple[int, int]) -> Sliced:
        """`[patches, pixels]` to `[cells, out_hidden_size]`. `grid` is in cells."""
        backend, encoder, cell = self._backend, self._encoder, self._merge**2
        windows = self._windows(grid)
        cells = torch.cat(windows)
        order = (cells[:, None] * cell + torch.arange(cell)).flatten()
        cu_seqlens = [0, *accumulate(cell * len(window) for window in windows)]

        hidden = yield from encoder.project(self._patch_embedding, patches)
        del patches  # a photograph's are hundreds of megabytes
        hidden = backend.take(hidden, backend.upload(order))
        encoding = encoder(hidden, self._rotation(grid, order), cu_seqlens)
        del hidden  # so that the encoder can free it
        hidden = yield from encoding
        hidden = backend.norm(hidden, self._merger_norm).view(len(cells), -1)
        hidden = yield from encoder.project(self._merger_up, hidden)
        hidden = yield from encoder.project(self._merger_down, hidden)
        return backend.take(hidden, backend.upload(cells.argsort()))

    def _windows(self, grid: tuple[int, int]) -> list[Tensor]:
        """The cells of each. Those at the right and the bottom may have fewer."""
        bands = torch.arange(grid[0] * grid[1]).view(grid).split(self._window)
        return [window.flatten() for band in bands for window in band.split(self._window, dim=1)]

    def _rotation(self, grid: tuple[int, int], order: Tensor) -> Rotation:
        """Half of the frequencies follow a patch's row, and half its column."""
        merge = self._merge
        cell_row, cell_column, row, column = torch.unravel_index(order, (*grid, merge, merge))
        positions = torch.stack([cell_row * merge + row, cell_column * merge + column], dim=1)
        angles = self._backend.upload((positions[:, :, None] * self._frequencies).flatten(1))
        return Rotation(angles.cos(), angles.sin())


def _layer(loader: TowerLoader, config: Any, index: int) -> EncoderLayer:
    backend, name = loader.backend, f"tower.blocks.{index}"
    width, inner = config.hidden_size, config.intermediate_size
    gate_up = [loader.inner(f"{name}.mlp.{part}_proj", inner, width) for part in ("gate", "up")]
    return EncoderLayer(
        attention_norm=loader.rms_norm(f"{name}.norm1", width, _EPS),
        qkv=backend.linear(loader.inner(f"{name}.attn.qkv", 3 * width, width)),
        output=backend.linear(loader.inner(f"{name}.attn.proj", width, width)),
        mlp_norm=loader.rms_norm(f"{name}.norm2", width, _EPS),
        up=backend.gated_linear(Projection.stacked(gate_up), read_activation(config.hidden_act)),
        down=backend.linear(loader.inner(f"{name}.mlp.down_proj", width, inner)),
        is_windowed=index not in config.fullatt_block_indexes,
    )

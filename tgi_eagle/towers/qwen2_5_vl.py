"""Qwen2.5-VL's tower: pictures of any size, with RoPE on two axes and attention in windows.

A cell is a square of patches that the merger makes into one placeholder. The image processor lists
patches cell by cell, and the layers see the cells window by window.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.backends.base import Projection, Rotation
from tgi_eagle.inputs.prompt import Grid
from tgi_eagle.layers.rotary import plain_frequencies
from tgi_eagle.towers.encoder import Encoder, EncoderLayer, Sliced
from tgi_eagle.towers.loader import TowerLoader, head_dim, read_activation

_EPS = 1e-6


class _Layout(NamedTuple):
    """The cells of some pictures, window by window."""

    order: Tensor  # [cells], each one's place in the processor's list
    inverse: Tensor  # [cells], of that permutation
    coordinates: Tensor  # [2, cells], each one's row and column in its picture
    pictures: list[int]  # `cu_seqlens`, in patches
    windows: list[int]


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
        ).to(backend.device)
        # [patches of a cell, 2]: each one's row and column in it
        self._offsets = torch.tensor([*product(range(self._merge), repeat=2)]).to(backend.device)
        kernel = (config.in_channels, config.temporal_patch_size, patch, patch)
        self._patch_pixels = math.prod(kernel)
        self._patch_embedding = loader.patch_embedding(
            "tower.patch_embed.proj", width, *kernel, has_bias=False
        )
        layers = [_layer(loader, config, index) for index in range(config.depth)]
        self._encoder = Encoder(backend, layers, config.num_heads)
        merged, outputs = width * self._merge**2, config.out_hidden_size
        self._merger_norm = loader.rms_norm("tower.merger.ln_q", width, _EPS)
        self._merger_up = backend.linear(loader.outer("tower.merger.mlp.0", merged, merged), "gelu")
        self._merger_down = backend.linear(loader.outer("tower.merger.mlp.2", outputs, merged))

    def __call__(self, patches: Tensor, grids: Sequence[Grid]) -> Sliced:
        """`[patches, pixels]` to `[cells, out_hidden_size]`, one picture after another."""
        backend, encoder, layout = self._backend, self._encoder, self._layout(grids)
        rows, cells = len(patches), len(layout.order)
        if rows != layout.pictures[-1]:
            raise ValueError("its patches do not fill its grid")

        hidden = yield from encoder.project(self._patch_embedding, patches)
        del patches  # a photograph's are hundreds of megabytes
        hidden = backend.take(hidden.view(cells, -1), layout.order).view(rows, -1)
        encoding = encoder(hidden, layout.pictures, layout.windows, self._rotation(layout))
        del hidden  # so that the encoder can free it
        hidden = yield from encoding
        hidden = backend.norm(hidden, self._merger_norm).view(cells, -1)
        hidden = yield from encoder.project(self._merger_up, hidden)
        hidden = yield from encoder.project(self._merger_down, hidden)
        return backend.take(hidden, layout.inverse)

    def blank_tile(self, grid: Grid) -> Tensor:
        patches = math.prod(grid) * self._merge**2
        return torch.zeros(patches, self._patch_pixels, dtype=torch.uint8)

    def _layout(self, grids: Sequence[Grid]) -> _Layout:
        """With no loop over the windows, of which a photograph has a thousand."""
        side, cell = self._window, self._merge**2
        sizes = [math.prod(grid) for grid in grids]
        picture = np.repeat(np.arange(len(grids)), sizes)
        row, column = np.concatenate([np.indices(grid).reshape(2, -1) for grid in grids], axis=1)
        most = max(max(grid) for grid in grids)
        # Windows at the right and the bottom may have fewer cells.
        window = (picture * most + row // side) * most + column // side
        order = np.argsort(window, kind="stable")
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        starts = np.flatnonzero(np.diff(window[order], prepend=-1))
        packed = np.stack([order, inverse, row[order], column[order]])
        uploaded = self._backend.upload(torch.from_numpy(packed))
        return _Layout(
            order=uploaded[0],
            inverse=uploaded[1],
            coordinates=uploaded[2:],
            pictures=(cell * np.cumsum([0, *sizes])).tolist(),
            windows=(cell * np.append(starts, len(order))).tolist(),
        )

    def _rotation(self, layout: _Layout) -> Rotation:
        """Half of the frequencies follow a patch's row, and half its column."""
        corners = layout.coordinates.T * self._merge
        positions = (corners[:, None] + self._offsets).flatten(0, 1).contiguous()  # [patches, 2]
        angles = (positions[:, :, None] * self._frequencies).flatten(1)
        return Rotation(angles.cos(), angles.sin())


def _layer(loader: TowerLoader, config: Any, index: int) -> EncoderLayer:
    backend, name = loader.backend, f"tower.blocks.{index}"
    width, inner = config.hidden_size, config.intermediate_size
    gate_up = [loader.mlp_up(f"{name}.mlp.{part}_proj", inner, width) for part in ("gate", "up")]
    return EncoderLayer(
        attention_norm=loader.rms_norm(f"{name}.norm1", width, _EPS),
        qkv=backend.linear(loader.inner(f"{name}.attn.qkv", 3 * width, width)),
        output=backend.linear(loader.inner(f"{name}.attn.proj", width, width)),
        mlp_norm=loader.rms_norm(f"{name}.norm2", width, _EPS),
        up=backend.gated_linear(Projection.stacked(gate_up), read_activation(config.hidden_act)),
        down=backend.linear(loader.mlp_down(f"{name}.mlp.down_proj", width, inner)),
        is_windowed=index not in config.fullatt_block_indexes,
    )

"""Qwen2.5-VL's tower, most of whose layers attend in windows. They see cells window by window."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.backends.base import Projection
from tgi_eagle.inputs.prompt import Grid
from tgi_eagle.towers.encoder import EncoderLayer, Sliced
from tgi_eagle.towers.loader import TowerLoader, read_activation
from tgi_eagle.towers.qwen import EPS, QwenTower, cell_coordinates


class _Layout(NamedTuple):
    """The cells of some pictures, window by window."""

    order: Tensor  # [cells], each one's place in the processor's list
    inverse: Tensor  # [cells], of that permutation
    coordinates: Tensor  # [2, cells], each one's row and column in its picture
    windows: list[int]  # `cu_seqlens`, in patches


class Qwen25Tower(QwenTower):
    def __init__(self, loader: TowerLoader, config: Any) -> None:
        # A window's side, in cells.
        self._window: int = config.window_size // config.spatial_merge_size // config.patch_size
        if self._window < 1:
            raise ValueError(f"window_size {config.window_size} is smaller than a merged patch")
        super().__init__(loader, config)
        norm = loader.rms_norm("tower.merger.ln_q", self._width, EPS)
        self._merger = self._load_merger(
            loader, norm, "tower.merger.mlp.0", "tower.merger.mlp.2", config.out_hidden_size
        )

    def __call__(self, patches: Tensor, grids: Sequence[Grid]) -> Sliced:
        backend, encoder = self._backend, self._encoder
        pictures, layout = self._cu_seqlens(patches, grids), self._layout(grids)
        rows, cells = len(patches), len(layout.order)

        hidden = yield from encoder.project(self._patch_embedding, patches)
        del patches  # a photograph's are hundreds of megabytes
        hidden = backend.take(hidden.view(cells, -1), layout.order).view(rows, -1)
        rotation = self._rotation(self._patch_positions(layout.coordinates))
        encoding = encoder(hidden, pictures, layout.windows, rotation)
        del hidden, rotation  # so that the encoder can free them
        hidden = yield from self._merger(encoder, (yield from encoding), cells)
        return backend.take(hidden, layout.inverse)

    def _layout(self, grids: Sequence[Grid]) -> _Layout:
        """With no loop over the windows, of which a photograph has a thousand."""
        side, cell = self._window, self._merge**2
        picture = np.repeat(np.arange(len(grids)), [math.prod(grid) for grid in grids])
        row, column = cell_coordinates(grids)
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
            windows=(cell * np.append(starts, len(order))).tolist(),
        )

    def _layer(self, loader: TowerLoader, config: Any, index: int) -> EncoderLayer:
        backend, name = loader.backend, f"tower.blocks.{index}"
        width, inner = self._width, config.intermediate_size
        parts = [loader.mlp_up(f"{name}.mlp.{part}_proj", inner, width) for part in ("gate", "up")]
        return EncoderLayer(
            attention_norm=loader.rms_norm(f"{name}.norm1", width, EPS),
            qkv=backend.linear(loader.inner(f"{name}.attn.qkv", 3 * width, width)),
            output=backend.linear(loader.inner(f"{name}.attn.proj", width, width)),
            mlp_norm=loader.rms_norm(f"{name}.norm2", width, EPS),
            up=backend.gated_linear(Projection.stacked(parts), read_activation(config.hidden_act)),
            down=backend.linear(loader.mlp_down(f"{name}.mlp.down_proj", width, inner)),
            is_windowed=index not in config.fullatt_block_indexes,
        )

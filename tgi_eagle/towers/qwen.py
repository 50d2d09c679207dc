"""What the Qwen towers share: pictures of any size, RoPE on two axes, and a merger.

A cell is a square of patches that the merger makes into one placeholder. The image processor lists
patches cell by cell.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_eagle.backends.base import Linear, Norm, Rotation
from tgi_eagle.inputs.prompt import Grid
from tgi_eagle.layers.rotary import plain_frequencies
from tgi_eagle.towers.encoder import Encoder, EncoderLayer, Sliced
from tgi_eagle.towers.loader import TowerLoader, head_dim, read_activation

EPS = 1e-6


@dataclass(frozen=True)
class Merger:
    norm: Norm  # of a patch or of a cell, as its width says
    up: Linear
    down: Linear

    def __call__(self, encoder: Encoder, hidden: Tensor, cells: int) -> Sliced:
        """`[patches, width]` to `[cells, the decoder's hidden_size]`."""
        hidden = encoder.backend.norm(hidden.view(-1, len(self.norm.weight)), self.norm)
        hidden = yield from encoder.project(self.up, hidden.view(cells, -1))
        return (yield from encoder.project(self.down, hidden))


class QwenTower(ABC):
    has_patch_bias = False

    def __init__(self, loader: TowerLoader, config: Any) -> None:
        backend, patch = loader.backend, config.patch_size
        self._backend = backend
        # Qwen2-VL's `hidden_size` is the decoder's.
        self._width: int = getattr(config, "embed_dim", config.hidden_size)
        self._merge: int = config.spatial_merge_size  # a cell's side, in patches
        self._frequencies = plain_frequencies(
            config.rope_parameters["rope_theta"], head_dim(self._width, config.num_heads) // 2
        ).to(backend.device)
        # [patches of a cell, 2]: each one's row and column in it
        self._offsets = torch.tensor([*product(range(self._merge), repeat=2)]).to(backend.device)
        kernel = (config.in_channels, config.temporal_patch_size, patch, patch)
        self._patch_pixels = math.prod(kernel)
        self._patch_embedding = loader.patch_embedding(
            "tower.patch_embed.proj", self._width, *kernel, has_bias=self.has_patch_bias
        )
        layers = [self._layer(loader, config, index) for index in range(config.depth)]
        self._encoder = Encoder(backend, layers, config.num_heads)

    @abstractmethod
    def __call__(self, patches: Tensor, grids: Sequence[Grid]) -> Sliced:
        """`[patches, pixels]` to `[cells, features]`, one picture after another."""

    @abstractmethod
    def _layer(self, loader: TowerLoader, config: Any, index: int) -> EncoderLayer: ...

    def blank_tile(self, grid: Grid) -> Tensor:
        patches = math.prod(grid) * self._merge**2
        return torch.zeros(patches, self._patch_pixels, dtype=torch.uint8)

    def _cu_seqlens(self, patches: Tensor, grids: Sequence[Grid]) -> list[int]:
        """Where each picture's patches start, and the last one's end."""
        cells = np.cumsum([0, *map(math.prod, grids)])
        cu_seqlens: list[int] = (self._merge**2 * cells).tolist()
        if len(patches) != cu_seqlens[-1]:
            raise ValueError("its patches do not fill its grid")
        return cu_seqlens

    def _patch_positions(self, coordinates: Tensor) -> Tensor:
        """From the rows and columns of cells, `[2, cells]`, to those of patches, `[patches, 2]`."""
        corners = coordinates.T * self._merge
        return (corners[:, None] + self._offsets).flatten(0, 1).contiguous()

    def _rotation(self, positions: Tensor) -> Rotation:
        """Half of the frequencies follow a patch's row, and half its column."""
        angles = (positions[:, :, None] * self._frequencies).flatten(1)
        return Rotation(angles.cos(), angles.sin())

    def _load_merger(
        self, loader: TowerLoader, norm: Norm, up: str, down: str, outputs: int
    ) -> Merger:
        merged = self._width * self._merge**2
        return Merger(
            norm,
            self._backend.linear(loader.outer(up, merged, merged), "gelu"),
            self._backend.linear(loader.outer(down, outputs, merged)),
        )

    def _plain_layer(
        self, loader: TowerLoader, config: Any, index: int, inner: int, mlp: str
    ) -> EncoderLayer:
        """With LayerNorm, and an MLP of the two layers that are named `mlp` and a number."""
        backend, name, width = self._backend, f"tower.blocks.{index}", self._width
        up = loader.mlp_up(f"{name}.mlp.{mlp}1", inner, width)
        return EncoderLayer(
            attention_norm=loader.layer_norm(f"{name}.norm1", width, EPS),
            qkv=backend.linear(loader.inner(f"{name}.attn.qkv", 3 * width, width)),
            output=backend.linear(loader.inner(f"{name}.attn.proj", width, width)),
            mlp_norm=loader.layer_norm(f"{name}.norm2", width, EPS),
            up=backend.linear(up, read_activation(config.hidden_act)),
            down=backend.linear(loader.mlp_down(f"{name}.mlp.{mlp}2", width, inner)),
        )


def cell_coordinates(grids: Sequence[Grid]) -> NDArray[np.int64]:
    """`[2, cells]`: each one's row and column in its picture."""
    return np.concatenate([np.indices(grid).reshape(2, -1) for grid in grids], axis=1)

"""Qwen2-VL's tower, in which each patch attends to its whole picture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.inputs.prompt import Grid
from tgi_eagle.towers.encoder import EncoderLayer, Sliced
from tgi_eagle.towers.loader import TowerLoader
from tgi_eagle.towers.qwen import EPS, QwenTower, cell_coordinates


class Qwen2Tower(QwenTower):
    def __init__(self, loader: TowerLoader, config: Any) -> None:
        super().__init__(loader, config)
        norm = loader.layer_norm("tower.merger.ln_q", self._width, EPS)
        self._merger = self._load_merger(
            loader, norm, "tower.merger.mlp.0", "tower.merger.mlp.2", config.hidden_size
        )

    def __call__(self, patches: Tensor, grids: Sequence[Grid]) -> Sliced:
        encoder, pictures = self._encoder, self._cu_seqlens(patches, grids)
        coordinates = self._backend.upload(torch.from_numpy(cell_coordinates(grids)))
        rotation = self._rotation(self._patch_positions(coordinates))

        hidden = yield from encoder.project(self._patch_embedding, patches)
        encoding = encoder(hidden, pictures, rotation=rotation)
        del patches, hidden  # a photograph's are hundreds of megabytes
        return (yield from self._merger(encoder, (yield from encoding), coordinates.shape[1]))

    def _layer(self, loader: TowerLoader, config: Any, index: int) -> EncoderLayer:
        return self._plain_layer(loader, config, index, int(self._width * config.mlp_ratio), "fc")

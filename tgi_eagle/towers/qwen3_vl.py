"""Qwen3-VL's tower: Qwen2-VL's with a learned table of positions, and DeepStack.

DeepStack gives some inner layers a merger each. A cell's features are the last merger's result and
then theirs, side by side.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.inputs.prompt import Grid
from tgi_eagle.towers.encoder import EncoderLayer, Sliced
from tgi_eagle.towers.loader import TowerLoader
from tgi_eagle.towers.qwen import EPS, Merger, QwenTower, cell_coordinates


class Qwen3Tower(QwenTower):
    has_patch_bias = True

    def __init__(self, loader: TowerLoader, config: Any) -> None:
        super().__init__(loader, config)
        width, side = self._width, math.isqrt(config.num_position_embeddings)
        table = loader.weights.get("tower.pos_embed.weight", side**2, width)
        # [1, width, side, side]
        self._table = table.to(self._backend.device, torch.float32).T.view(1, width, side, side)

        def merger(name: str, normed: int) -> Merger:
            norm = loader.layer_norm(f"{name}.norm", normed, EPS)
            up, down = f"{name}.linear_fc1", f"{name}.linear_fc2"
            return self._load_merger(loader, norm, up, down, config.out_hidden_size)

        taps = list(config.deepstack_visual_indexes)
        if taps != sorted(set(taps) & set(range(config.depth))):
            raise ValueError("deepstack_visual_indexes must be layers of the tower, in order")
        mergers = [
            merger(f"tower.deepstack_merger_list.{index}", width * self._merge**2)
            for index in range(len(taps))
        ]
        mergers.append(merger("tower.merger", width))
        # Each merger, after the layers that follow the one before it.
        ends = [*(tap + 1 for tap in taps), config.depth]
        self._stages = [
            (replace(self._encoder, layers=self._encoder.layers[start:end]), merger)
            for start, end, merger in zip([0, *ends], ends, mergers, strict=False)
        ]

    def __call__(self, patches: Tensor, grids: Sequence[Grid]) -> Sliced:
        pictures = self._cu_seqlens(patches, grids)
        coordinates = self._backend.upload(torch.from_numpy(cell_coordinates(grids)))
        rotation = self._rotation(self._patch_positions(coordinates))

        hidden = yield from self._encoder.project(self._patch_embedding, patches)
        del patches  # a photograph's are hundreds of megabytes
        self._add_positions(hidden, grids)
        features = []
        for encoder, merger in self._stages:
            encoding = encoder(hidden, pictures, rotation=rotation)
            del hidden  # so that the encoder can free it
            hidden = yield from encoding
            features.append((yield from merger(encoder, hidden, coordinates.shape[1])))
        return torch.cat([features[-1], *features[:-1]], dim=1)

    def _add_positions(self, hidden: Tensor, grids: Sequence[Grid]) -> None:
        """The table is stretched over each picture. A clip's frames share one stretching."""
        merge, start = self._merge, 0
        for (rows, columns), alike in groupby(grids):
            stretched = functional.interpolate(
                self._table, (rows * merge, columns * merge), mode="bilinear", align_corners=True
            )
            by_cell = stretched.view(-1, rows, merge, columns, merge).permute(1, 3, 2, 4, 0)
            stop = start + len(list(alike)) * rows * columns * merge**2
            hidden[start:stop].view(-1, *by_cell.shape).add_(by_cell)
            start = stop

    def _layer(self, loader: TowerLoader, config: Any, index: int) -> EncoderLayer:
        return self._plain_layer(loader, config, index, config.intermediate_size, "linear_fc")

"""SigLIP, the tower of SmolVLM and Gemma3."""

from typing import Any

import torch
from torch import Tensor

from tgi_eagle.backends.base import Projection
from tgi_eagle.towers.encoder import Encoder, EncoderLayer, Sliced
from tgi_eagle.towers.loader import TowerLoader, head_dim, read_activation


class SiglipTower:
    def __init__(self, loader: TowerLoader, config: Any, positions: Tensor | None = None) -> None:
        """`positions` `[patches]` picks each patch's position embedding, if not its own."""
        backend, width, patch = loader.backend, config.hidden_size, config.patch_size
        head_dim(width, config.num_attention_heads)
        self.side: int = config.image_size // patch  # in patches
        self._backend, self._patch_size = backend, patch
        kernel = (config.num_channels, patch, patch)
        self._tile_shape = (1, config.num_channels, config.image_size, config.image_size)
        self._patch_embedding = loader.patch_embedding(
            "tower.embeddings.patch_embedding", width, *kernel, has_bias=True
        )
        table = loader.weights.get(
            "tower.embeddings.position_embedding.weight", self.side**2, width
        )
        table = table if positions is None else table[positions]
        self._position_embeddings = table.to(backend.device, backend.dtype)
        layers = [_layer(loader, config, index) for index in range(config.num_hidden_layers)]
        self._encoder = Encoder(backend, layers, config.num_attention_heads)
        self._final_norm = loader.layer_norm("tower.post_layernorm", width, config.layer_norm_eps)

    def __call__(self, pixels: Tensor) -> Sliced:
        """`[tiles, channels, height, width]` to `[tiles, side, side, hidden_size]`."""
        side, tiles = self.side, len(pixels)
        cu_seqlens = [tile * side**2 for tile in range(tiles + 1)]
        hidden = yield from self._encoder((yield from self._embed(pixels)), cu_seqlens)
        return self._backend.norm(hidden, self._final_norm).view(tiles, side, side, -1)

    def blank_tile(self) -> Tensor:
        return torch.zeros(self._tile_shape, dtype=torch.uint8)

    def _embed(self, pixels: Tensor) -> Sliced:
        size, positions = self._patch_size, self._position_embeddings
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        if patches.shape[1:3] != (self.side, self.side):
            raise ValueError("the image processor's size is not the vision tower's image_size")
        patches = patches.flatten(3).flatten(0, 2).contiguous()
        hidden = yield from self._encoder.project(self._patch_embedding, patches)
        hidden.view(len(pixels), *positions.shape).add_(positions)
        return hidden


def _layer(loader: TowerLoader, config: Any, index: int) -> EncoderLayer:
    backend, name = loader.backend, f"tower.encoder.layers.{index}"
    width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
    qkv = [loader.inner(f"{name}.self_attn.{part}_proj", width, width) for part in "qkv"]
    up = loader.mlp_up(f"{name}.mlp.fc1", inner, width)
    return EncoderLayer(
        attention_norm=loader.layer_norm(f"{name}.layer_norm1", width, eps),
        qkv=backend.linear(Projection.stacked(qkv)),
        output=backend.linear(loader.inner(f"{name}.self_attn.out_proj", width, width)),
        mlp_norm=loader.layer_norm(f"{name}.layer_norm2", width, eps),
        up=backend.linear(up, read_activation(config.hidden_act)),
        down=backend.linear(loader.mlp_down(f"{name}.mlp.fc2", width, inner)),
    )

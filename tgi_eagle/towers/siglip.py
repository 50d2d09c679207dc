"""SigLIP, the tower of SmolVLM and Gemma3."""

from typing import Any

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
        self._patch_embedding = backend.linear(
            loader.outer(
                "tower.embeddings.patch_embedding", width, config.num_channels, patch, patch
            )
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
        """`[channels, height, width]` to `[side, side, hidden_size]`."""
        hidden = yield from self._encoder((yield from self._embed(pixels)))
        return self._backend.norm(hidden, self._final_norm).view(self.side, self.side, -1)

    def _embed(self, pixels: Tensor) -> Sliced:
        size = self._patch_size
        patches = pixels.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4)
        if patches.shape[:2] != (self.side, self.side):
            raise ValueError("the image processor's size is not the vision tower's image_size")
        patches = patches.flatten(2).flatten(0, 1).contiguous()
        hidden = yield from self._encoder.project(self._patch_embedding, patches)
        return self._backend.add(hidden, self._position_embeddings)


def _layer(loader: TowerLoader, config: Any, index: int) -> EncoderLayer:
    backend, name = loader.backend, f"tower.encoder.layers.{index}"
    width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
    qkv = [loader.inner(f"{name}.self_attn.{part}_proj", width, width) for part in "qkv"]
    up = loader.inner(f"{name}.mlp.fc1", inner, width)
    return EncoderLayer(
        attention_norm=loader.layer_norm(f"{name}.layer_norm1", width, eps),
        qkv=backend.linear(Projection.stacked(qkv)),
        output=backend.linear(loader.inner(f"{name}.self_attn.out_proj", width, width)),
        mlp_norm=loader.layer_norm(f"{name}.layer_norm2", width, eps),
        up=backend.linear(up, read_activation(config.hidden_act)),
        down=backend.linear(loader.inner(f"{name}.mlp.fc2", width, inner)),
    )

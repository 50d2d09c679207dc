"""Gemma3: local and global layers, and attention in both directions inside an image."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import Gemma3ImageProcessorPil

from tgi_eagle.backends.base import Projection
from tgi_eagle.core.errors import SetupError
from tgi_eagle.inputs.images import within_edge
from tgi_eagle.inputs.prompt import Grid, ImageItem
from tgi_eagle.layers.spec import DecoderSpec, LayerSpec
from tgi_eagle.shims.base import Shim, TiledVision, VisionLoader
from tgi_eagle.shims.llama import common_spec, read_rotary
from tgi_eagle.towers.encoder import Sliced
from tgi_eagle.towers.siglip import SiglipTower


def decoder_spec(config: Any) -> DecoderSpec:
    text = config.get_text_config()
    for setting in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if getattr(text, setting, None):
            raise SetupError(f"{setting} is not supported")
    kinds = {
        kind: LayerSpec(
            read_rotary(text, kind), text.sliding_window if kind == "sliding_attention" else None
        )
        for kind in set(text.layer_types)
    }
    return replace(
        common_spec(text, [kinds[kind] for kind in text.layer_types], text.hidden_activation),
        attention_scale=text.query_pre_attn_scalar**-0.5,
        tied_head=config.tie_word_embeddings,
        norm_offset=1.0,
        query_key_norms=True,
        sublayer_output_norms=True,
        embedding_scale=text.hidden_size**0.5,
        logit_softcap=text.final_logit_softcapping,
    )


class Gemma3Vision(TiledVision):
    bidirectional = True

    def __init__(self, loader: VisionLoader) -> None:
        super().__init__(loader, Gemma3ImageProcessorPil)
        config = loader.config
        self.marker, end = loader.tokenizer.convert_ids_to_tokens(
            [config.boi_token_index, config.eoi_token_index]
        )
        self._text = f"\n\n{self.marker}{self.placeholder * config.mm_tokens_per_image}{end}\n\n"
        tower, width = loader.tower, config.vision_config.hidden_size
        self._tower = SiglipTower(tower, config.vision_config)
        self._pool = self._tower.side // math.isqrt(config.mm_tokens_per_image)
        self._norm = tower.rms_norm(
            "projector.mm_soft_emb_norm", width, config.vision_config.layer_norm_eps, offset=1.0
        )
        matrix = tower.weights.get(
            "projector.mm_input_projection_weight", width, config.text_config.hidden_size
        )
        self._projector = self._backend.linear(Projection(tower.precision.projector(matrix.T)))

    def resize(self, picture: Image.Image) -> Image.Image:
        picture, processor = within_edge(picture, self._max_image_edge), self._processor
        if not processor.do_resize:
            return picture
        return picture.resize((processor.size.width, processor.size.height), processor.resample)

    def prepare(self, picture: Image.Image) -> ImageItem:
        # No pan-and-scan, like transformers' combined processor, whatever this one's own setting.
        pixels = self._process([picture], do_pan_and_scan=False)["pixel_values"]
        return ImageItem(self._text, [pixels.contiguous()])

    def encode(self, tiles: Tensor, grids: Sequence[Grid]) -> Sliced:
        patches = yield from self._tower(self.pixel_values(tiles))
        pooled = functional.avg_pool2d(patches.permute(0, 3, 1, 2), self._pool)
        return self._projector(pooled.permute(0, 2, 3, 1).flatten(0, 2).contiguous(), self._norm)


TEXT_SHIM = Shim(decoder_spec, renames={})
SHIM = Shim(
    decoder_spec,
    renames={
        r"language_model\.model\.|model\.language_model\.": "model.",
        r"language_model\.lm_head\.": "lm_head.",
        r"(model\.)?vision_tower\.(vision_model\.)?": "tower.",
        r"(model\.)?multi_modal_projector\.": "projector.",
    },
    vision=Gemma3Vision,
)

"""LoRA adapters that peft builds and saves, and oracles that run them."""

import copy

import peft
import torch

DECODER_LAYERS = r"(?!.*(vision|visual|connector)).*\.({})_proj"
EVERY_PROJECTION = DECODER_LAYERS.format("q|k|v|o|gate|up|down")


def save_adapter(oracle, folder, seed, targets=EVERY_PROJECTION, **settings):
    """Returns an oracle for the adapted model."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets} | settings)
    model = peft.get_peft_model(copy.deepcopy(oracle.model), config).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.15)
    model.save_pretrained(folder)
    adapted = copy.copy(oracle)
    adapted.model = model.get_base_model()
    return adapted

"""The layouts in which trainers save drafts. Each is read into our own fields and tensor names."""

from pathlib import Path
from typing import Any

from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.layouts import (
    angelslim,
    deepspec,
    eagle,
    medusa,
    mlp,
    modelopt,
    ours,
    specforge,
    speculators,
    speculators_dflash,
    unsupported,
    zlab,
)
from tgi_eagle.drafts.layouts.source import DraftLayout, Source

__all__ = ["LAYOUTS", "DraftLayout", "Source", "recognise"]

# The first that claims a config reads it.
LAYOUTS = (
    ours.LAYOUT,
    speculators.LAYOUT,
    speculators_dflash.LAYOUT,
    medusa.LAYOUT,
    mlp.LAYOUT,
    modelopt.LAYOUT,
    angelslim.LAYOUT,
    specforge.LAYOUT,
    deepspec.LAYOUT,
    zlab.LAYOUT,
    eagle.LAYOUT,
)


def recognise(path: Path, settings: dict[str, Any]) -> DraftLayout:
    if settings.get("quantization_config") or path.with_name("hf_quant_config.json").exists():
        raise SetupError(f"{path}: quantised drafts are not supported")
    if refusal := unsupported.refusal(path, settings):
        raise SetupError(f"{path}: {refusal}")
    for layout in LAYOUTS:
        if layout.claims(settings):
            return layout
    named = settings.get("speculators_model_type") or settings.get("architectures")
    raise SetupError(
        f"{path}: {named or 'this'} is not a drafter that tgi-eagle implements; "
        "those are EAGLE-1, 2 and 3, Medusa, the MLP speculator, DFlash and DSpark with Qwen3 "
        "layers, and P-EAGLE in the speculators layout"
    )

"""The layouts in which trainers save drafts. Each is read into our own fields and tensor names."""

from pathlib import Path
from typing import Any

from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.layouts import (
    angelslim,
    eagle,
    medusa,
    mlp,
    modelopt,
    ours,
    specforge,
    speculators,
)
from tgi_eagle.drafts.layouts.source import Dialect, Source

__all__ = ["DIALECTS", "Dialect", "Source", "recognise"]

# The first that claims a config reads it.
DIALECTS = (
    ours.DIALECT,
    speculators.DIALECT,
    medusa.DIALECT,
    mlp.DIALECT,
    modelopt.DIALECT,
    specforge.DIALECT,
    angelslim.DIALECT,
    eagle.DIALECT,
)


def recognise(path: Path, settings: dict[str, Any]) -> Dialect:
    if settings.get("quantization_config") or path.with_name("hf_quant_config.json").exists():
        raise SetupError(f"{path}: quantised drafts are not supported")
    for dialect in DIALECTS:
        if dialect.claims(settings):
            return dialect
    named = settings.get("speculators_model_type") or settings.get("architectures")
    raise SetupError(
        f"{path}: {named or 'this'} is not a drafter that tgi-eagle implements; "
        "those are EAGLE-1, 2 and 3, Medusa and the MLP speculator"
    )

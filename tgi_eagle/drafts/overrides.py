"""The readings that a draft's files may leave open or misstate, and how a user corrects them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tgi_eagle.core.errors import SetupError

# None of these changes which tensors a draft has.
_EAGLE = (
    "aux_boundaries",
    "image_rows",
    "scaled_embeddings",
    "rope_theta",
    "rope_scaling",
    "mrope_section",
    "mrope_interleaved",
    "mrope_shifted",
    "extra_input_norm",
    "norm_before_residual",
    "norm_output",
    "passes_before_heads",
    "lookback",
)
_BLOCK = ("block_size", "mask_token_id")
_PEAGLE = (
    *(name for name in _EAGLE if name not in ("norm_output", "passes_before_heads")),
    *_BLOCK,
)
_DFLASH = (
    "aux_boundaries",
    "rope_theta",
    "rope_scaling",
    "lookback",
    *_BLOCK,
    "sample_from_anchor",
    "causal_layers",
    "window_from_anchor",
    "embedding_scale",
)
READINGS_BY_KIND = {
    "eagle3": _EAGLE,
    "eagle1": _EAGLE,
    "peagle": _PEAGLE,
    "dflash": _DFLASH,
    "dspark": _DFLASH,
}
READINGS = tuple(dict.fromkeys(_EAGLE + _DFLASH))
_LISTS = ("aux_boundaries", "mrope_section")


def parse_overrides(settings: Iterable[str]) -> dict[str, Any]:
    """Each is `NAME=VALUE`. A value is JSON, but lists need no brackets and words no quotes."""
    overrides = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or name not in READINGS:
            fault = "unknown name" if equals else "expected NAME=VALUE"
            raise SetupError(
                f"--draft-override {setting}: {fault}; use one of {', '.join(READINGS)}"
            )
        try:
            is_bare_list = name in _LISTS and text[:1].isdigit()
            overrides[name] = json.loads(f"[{text}]" if is_bare_list else text)
        except ValueError:
            overrides[name] = text
    return overrides


def spell_override(name: str, value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"{name}={','.join(map(str, value))}"
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def check_overrides(overrides: Mapping[str, Any], kind: object) -> None:
    if not overrides:
        return
    if (names := READINGS_BY_KIND.get(str(kind))) is None:
        raise SetupError(
            f"--draft-override applies to EAGLE and block drafts, and this one is {kind}"
        )
    if other := [name for name in overrides if name not in names]:
        raise SetupError(
            f"--draft-override {other[0]} does not apply to {kind} drafts; "
            f"use one of {', '.join(names)}"
        )

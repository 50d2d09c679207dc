"""The readings that a draft's files may leave open or misstate, and how a user corrects them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tgi_eagle.core.errors import SetupError

# None of these changes which tensors a draft has.
READINGS = (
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
    if overrides and kind not in ("eagle3", "eagle1"):
        raise SetupError(f"--draft-override applies to EAGLE drafts, and this one is {kind}")

"""Tells a checkpoint's format from its settings alone, before its weights are downloaded."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tgi_eagle.core.errors import SetupError
from tgi_eagle.loading.checkpoint import Checkpoint
from tgi_eagle.loading.quantized.awq import Awq
from tgi_eagle.loading.quantized.base import Format
from tgi_eagle.loading.quantized.compressed_tensors import CompressedTensors
from tgi_eagle.loading.quantized.fp8 import Fp8
from tgi_eagle.loading.quantized.gptq import Gptq

FORMATS: dict[str, type[Format]] = {
    kind.method: kind for kind in (Awq, CompressedTensors, Fp8, Gptq)
}

_KEYS = ("quantization_config", "compression_config")
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # of older writers


def read_format(checkpoint: Checkpoint) -> Format | None:
    """None for a checkpoint of floats. One that we cannot read is refused."""
    path, settings = checkpoint.require("config.json"), checkpoint.read_json("config.json")
    own_file = next(filter(checkpoint.has, _OWN_FILES), None)
    for section in (settings, settings.get("text_config")):
        for key in _KEYS:
            if isinstance(section, dict) and section.get(key):
                return _validated(f"{path}: {key}", section[key])
    if own_file is not None:
        stated = checkpoint.read_json(own_file)
        method = "awq" if "zero_point" in stated else _OWN_FILES[own_file]
        return _validated(checkpoint.folder / own_file, {"quant_method": method} | stated)
    if checkpoint.has("hf_quant_config.json"):
        raise SetupError(
            f"{checkpoint.folder / 'hf_quant_config.json'}: "
            f"ModelOpt's quantised weights are not supported; these are: {', '.join(FORMATS)}"
        )
    return None


def _validated(where: Path | str, stated: Any) -> Format:
    if not isinstance(stated, dict):
        raise SetupError(f"{where}: expected a JSON object")
    if isinstance(nested := stated.get("quantization_config"), dict):  # early compressed-tensors
        stated = stated | nested
    method = stated.get("quant_method")
    if method == "sparseml" or (method is None and stated.get("kv_cache_scheme")):
        method = CompressedTensors.method
    if method is None and (stated.get("load_in_4bit") or stated.get("load_in_8bit")):
        method = "bitsandbytes"
    if not isinstance(method, str) or method.lower() not in FORMATS:
        raise SetupError(
            f"{where}: weights quantised with quant_method {method!r} are not supported; "
            f"these are: {', '.join(FORMATS)}"
        )
    try:
        return FORMATS[method.lower()].model_validate(stated)
    except ValidationError as error:
        raise SetupError(f"{where}: {method}: {_first_problem(error)}") from error


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    # For a field of several types, pydantic adds the one that it tried.
    parts = map(str, problem["loc"])
    field = ".".join(part for part in parts if "[" not in part and not part.startswith("_"))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"{field} is missing"
    if problem["type"] == "value_error":
        return f"{field}: {message}" if field else message
    expected = message.replace("Input should", "it must").replace("be None", "be unset")
    return f"{field} {problem['input']!r} is not supported; {expected}"

"""Says what computed a folder of traffic, so that states of two kinds are never mixed."""

import logging
from pathlib import Path
from typing import Any

from tgi_eagle.core.errors import SetupError
from tgi_eagle.loading.target import Target
from tgi_eagle.train.features import FORMAT, FORMAT_VERSION
from tgi_eagle.train.store import MANIFEST, UNQUANTISED, read_manifest

logger = logging.getLogger(__name__)


def traffic_manifest(target: Target, aux_layer_ids: tuple[int, ...]) -> dict[str, Any]:
    precision = target.precision.name
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "data": "traffic",
        "target_model_id": target.model_id,
        "target_fingerprint": target.fingerprint,
        "aux_boundaries": list(aux_layer_ids),
        "quantize": None if precision in UNQUANTISED else precision,
    }


def check_manifest(folder: Path, wanted: dict[str, Any], target: Target) -> bool:
    """Whether the folder's samples are still of use. Refuses one that is not ours to empty."""
    if not (folder / MANIFEST).exists():
        return False
    found = read_manifest(folder)
    if found.get("data") != wanted["data"]:
        raise SetupError(f"{folder} holds captured features, not traffic; choose another --learn")
    if not target.has_fingerprint(found.get("target_fingerprint")):
        raise SetupError(
            f"{folder} holds the traffic of {found.get('target_model_id')}, whose weights are not "
            f"those of {target.model_id}; choose another --learn"
        )
    for name in ("aux_boundaries", "quantize"):
        if found.get(name) != wanted[name]:
            logger.warning(
                "The traffic in %s is deleted: it was stored with %s %s, and that is now %s",
                folder,
                name,
                found.get(name),
                wanted[name],
            )
            return False
    return True

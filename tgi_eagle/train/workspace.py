"""The folder that lets an interrupted run resume: captured features and a checkpoint."""

import hashlib
import io
import json
import pickle
from pathlib import Path
from typing import Any

import torch

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.files import write_atomically

_CHECKPOINT_VERSION = 1


class Workspace:
    """Files are named by a hash of all that made them, so other settings never reuse them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        (folder / "features").mkdir(parents=True, exist_ok=True)

    def features_path(self, recipe: object) -> Path:
        return self._folder / "features" / f"{_name(recipe)}.safetensors"

    def save_checkpoint(self, recipe: object, state: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save({"format_version": _CHECKPOINT_VERSION, **state}, buffer)
        write_atomically(self._checkpoint_path(recipe), buffer.getvalue())

    def load_checkpoint(self, recipe: object) -> dict[str, Any] | None:
        path = self._checkpoint_path(recipe)
        if not path.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(path, weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise SetupError(f"{path}: {one_line(error)}; delete it to start over") from error
        if (version := state.pop("format_version", None)) != _CHECKPOINT_VERSION:
            raise SetupError(
                f"{path}: format_version is {version}, and this release reads {_CHECKPOINT_VERSION}"
            )
        return state

    def drop_checkpoint(self, recipe: object) -> None:
        self._checkpoint_path(recipe).unlink(missing_ok=True)

    def _checkpoint_path(self, recipe: object) -> Path:
        return self._folder / f"checkpoint-{_name(recipe)}.pt"


def _name(recipe: object) -> str:
    return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:24]

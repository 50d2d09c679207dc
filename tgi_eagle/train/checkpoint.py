"""The checkpoint from which an interrupted run resumes."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.files import write_atomically
from tgi_eagle.inputs.dataset.rows import digest
from tgi_eagle.loading.checkpoint import read_pickled

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class CheckpointFile:
    path: Path

    @classmethod
    def for_recipe(cls, folder: Path, recipe: object) -> "CheckpointFile":
        """It is named by a hash of all that it depends on, so other settings never reuse it."""
        return cls(folder / f"checkpoint-{digest(recipe)}.pt")

    def save(self, state: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save({"format_version": _FORMAT_VERSION, **state}, buffer)
        write_atomically(self.path, buffer.getvalue())

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            state = read_pickled(self.path, self.path)
        except SetupError as error:
            raise SetupError(f"{error}; delete it to start over") from error
        if (version := state.pop("format_version", None)) != _FORMAT_VERSION:
            raise SetupError(
                f"{self.path}: format_version is {version}; this release reads {_FORMAT_VERSION}"
            )
        return state

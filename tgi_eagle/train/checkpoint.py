"""The checkpoint from which an interrupted run resumes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils.serialization import config as serialization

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
        def write(file: BinaryIO) -> None:
            try:
                torch.save({"format_version": _FORMAT_VERSION, **state}, file)
            except RuntimeError as error:
                # After a failed write, torch fails again as it closes its archive.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise

        write_atomically(self.path, write)

    def load(self, mmap: bool = False) -> dict[str, Any] | None:
        """With `mmap`, a rank reads only the rows that it takes."""
        if not self.path.exists():
            return None
        try:
            with serialization.patch({"load.mmap": mmap}):  # type: ignore[attr-defined]
                state = read_pickled(self.path, self.path)
        except SetupError as error:
            raise SetupError(f"{error}; delete it to start over") from error
        if (version := state.pop("format_version", None)) != _FORMAT_VERSION:
            raise SetupError(
                f"{self.path}: format_version is {version}; this release reads {_FORMAT_VERSION}"
            )
        return state

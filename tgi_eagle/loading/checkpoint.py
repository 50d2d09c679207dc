"""The files of a model or draft, from a folder or the Hugging Face Hub."""

import json
import pickle
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from huggingface_hub import list_repo_files, snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.layers.weights import StoredTensor, TensorSlice, Weights

_WEIGHTS = "model.safetensors"
SETTINGS_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
WEIGHT_FILES = ("model*.safetensors", "gptq_model-*.safetensors")
_AUTO_GPTQ_WEIGHTS = re.compile(r"(gptq_model-\dbit(--?\d+g)?\.safetensors)(\.index\.json)?")
_NO_GGUF = "which is not supported; give the safetensors checkpoint that it was converted from"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    repo_id: str | None = None  # if it is from the Hub, and so holds only the files asked for

    @classmethod
    def locate(cls, name: str, revision: str | None, files: Sequence[str]) -> "Checkpoint":
        """`name` is a folder, or a Hub id whose `files` are downloaded if need be."""
        path = Path(name).expanduser()
        if path.is_dir():
            if revision is not None:
                raise SetupError(f"--revision applies to Hub models, and {name} is a folder")
            return cls(path)
        # A file, or one of a repository's files in llama.cpp's spelling.
        if _is_gguf_file(path) or re.search(r"\.gguf$|gguf:\w+$", name, re.IGNORECASE):
            raise SetupError(f"{name} is GGUF, {_NO_GGUF}")
        if path.exists():
            raise SetupError(f"{name} is a file; give its folder")
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise SetupError(f"{name}: no such folder")
        try:
            folder = snapshot_download(name, revision=revision, allow_patterns=list(files))
        except Exception as error:  # the Hub's client raises its HTTP library's errors too
            raise SetupError(
                f"{name} is not a folder, and the Hub did not provide it: {one_line(error)}"
            ) from error
        return cls(Path(folder), name)

    @property
    def commit(self) -> str | None:
        """The Hub's commit, which names the folder of a download."""
        return self.folder.name if self.folder.parent.name == "snapshots" else None

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def require(self, name: str) -> Path:
        if not self.has(name):
            if self._holds_only_gguf():
                raise SetupError(f"{self.repo_id or self.folder} holds only GGUF, {_NO_GGUF}")
            raise SetupError(f"{self.folder / name}: no such file")
        return self.folder / name

    def _holds_only_gguf(self) -> bool:
        names = [path.name for pattern in ("*", "*/*") for path in self.folder.glob(pattern)]
        if self.repo_id is not None:
            with suppress(Exception):  # offline, the plainer message will do
                names = list_repo_files(self.repo_id, revision=self.commit)
        suffixes = {Path(name).suffix.lower() for name in names}
        return ".gguf" in suffixes and ".safetensors" not in suffixes

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.require(name)
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(f"{path}: not readable as JSON: {one_line(error)}") from error
        if not isinstance(content, dict):
            raise SetupError(f"{path}: expected a JSON object")
        return content

    def check_for_transformers(self, *names: str) -> None:
        """Its errors for these files, once edited, name neither the cause nor the right file."""
        for name in filter(self.has, names):
            path = self.folder / name
            try:
                text = path.read_text(encoding="utf-8")
            except UnicodeDecodeError as error:
                raise SetupError(f"{path}: it is not UTF-8; save it as that") from error
            if path.suffix == ".json":
                self.read_json(name)
                if text.startswith("\ufeff"):
                    raise SetupError(f"{path}: save it as UTF-8 without a byte-order mark (BOM)")

    def weights(
        self,
        renames: Mapping[str, str] | None = None,
        dtype: torch.dtype | None = None,
        file_name: str | None = None,
    ) -> Weights:
        """The tensors, each renamed by the first pattern in `renames` that matches its start."""
        file_name = file_name or self._model_file_name()
        names, index = [file_name], f"{file_name}.index.json"
        if not self.has(file_name) and self.has(index):
            weight_map = self.read_json(index).get("weight_map")
            if not isinstance(weight_map, dict):
                raise SetupError(f"{self.folder / index}: weight_map is missing")
            names = sorted(set(map(str, weight_map.values())))
        stored = {
            renamed(name, renames or {}): tensor
            for path in map(self.require, names)
            for name, tensor in _list_tensors(path).items()
        }
        source = self.folder / file_name if names == [file_name] else self.folder
        return Weights(str(source), stored, dtype)

    def _model_file_name(self) -> str:
        """AutoGPTQ names the file after its settings, unless it is told otherwise."""
        if self.has(_WEIGHTS) or self.has(f"{_WEIGHTS}.index.json"):
            return _WEIGHTS
        matches = (_AUTO_GPTQ_WEIGHTS.fullmatch(path.name) for path in self.folder.iterdir())
        names = sorted({match[1] for match in matches if match})
        if len(names) > 1:
            raise SetupError(f"{self.folder} holds {' and '.join(names)}; keep one of them")
        return names[0] if names else _WEIGHTS


def _is_gguf_file(path: Path) -> bool:
    """By its content, since Ollama names its files by their hashes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_pickled(source: Path | BinaryIO, path: Path) -> dict[str, Any]:
    """What `torch.save` wrote at `path`, provided that it holds data and no code."""
    try:
        content = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SetupError(f"{path}: it is damaged, or holds more than tensors") from error
    except Exception as error:  # a damaged file can raise nearly anything
        raise SetupError(f"{path}: not a PyTorch file: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path}: expected tensors by name")
    return content


def _list_tensors(path: Path) -> Mapping[str, StoredTensor]:
    if path.suffix != ".safetensors":
        content = read_pickled(path, path)
        if other := [name for name, value in content.items() if not isinstance(value, Tensor)]:
            raise SetupError(f"{path}: {other[0]} is not a tensor")
        return Weights.from_tensors(str(path), content).stored
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except (OSError, SafetensorError) as error:
        raise SetupError(f"{path}: not a safetensors file: {one_line(error)}") from error
    return {n: StoredTensor(shape, partial(_read, path, n)) for n, shape in shapes.items()}


def renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        if match := re.match(pattern, name):
            return replacement + name[match.end() :]
    return name


def _read(path: Path, name: str, part: TensorSlice) -> Tensor:
    # A copy, and a mapping for each tensor, so the file's pages don't stay resident beside ours.
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_slice(name)[part] if part else file.get_tensor(name)
        return tensor.clone(memory_format=torch.contiguous_format)

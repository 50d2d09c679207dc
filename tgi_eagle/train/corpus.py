"""The features that a run learns from. They stay on disk, and are read a batch at a time."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_eagle.core.errors import SetupError
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.loading.target import Target
from tgi_eagle.train.features import Features
from tgi_eagle.train.foreign_features import READERS, find_aux_layer_ids, read_foreign
from tgi_eagle.train.store import MANIFEST, read_manifest

logger = logging.getLogger(__name__)

_SUBJECTS_PER_HELD_OUT = 20
_MOST_HELD_OUT_SUBJECTS = 32

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class FeatureFiles:
    folder: Path
    names: NDArray[np.bytes_]  # relative to the folder
    read: Callable[[Path], Features]
    aux_layer_ids: tuple[int, ...]

    @classmethod
    def find(cls, folder: Path, target: Target) -> "FeatureFiles":
        """Ours or another trainer's, provided that this target computed them."""
        if not folder.is_dir():
            raise SetupError(f"{folder}: no such folder")
        if (folder / MANIFEST).exists():
            manifest = read_manifest(folder)
            if not target.has_fingerprint(manifest.get("target_fingerprint")):
                raise SetupError(
                    f"{folder} was captured from {manifest.get('target_model_id')}, "
                    f"whose weights are not those of {target.model_id}"
                )
            aux_layer_ids = tuple(manifest.get("aux_boundaries") or ())
            return cls(folder, _names(folder, ["[0-9]*.safetensors"]), Features.load, aux_layer_ids)
        names = _names(folder, READERS)
        if not len(names):
            raise SetupError(f"{folder} has no {MANIFEST}, and no {' or '.join(READERS)} files")
        aux_layer_ids = find_aux_layer_ids(folder / names[0].decode(), target)
        logger.warning("The states in %s are those at boundaries %s", folder, list(aux_layer_ids))
        return cls(folder, names, partial(read_foreign, target=target), aux_layer_ids)

    def __getitem__(self, index: int) -> Features:
        return self.read(self.folder / self.names[index].decode())


def _names(folder: Path, patterns: Iterable[str]) -> NDArray[np.bytes_]:
    paths = (path for pattern in patterns for path in folder.rglob(pattern))
    return np.sort(np.array([bytes(path.relative_to(folder)) for path in paths], np.bytes_))


class Corpus:
    """Holds out whole subjects. It keeps a few dozen bytes in memory for each sample."""

    def __init__(self, files: FeatureFiles, target: Target) -> None:
        self.files = files
        self._target = target
        self.lengths = np.zeros(len(files.names), np.int64)  # in answer tokens
        # [vocab]: how many training answers have each token
        self._uses = torch.zeros(target.spec.vocab_size, dtype=torch.int64)
        subjects = np.zeros(len(files.names), np.uint64)
        for index in range(len(files.names)):
            features = files[index]
            self.lengths[index] = len(features.answer_positions)
            subjects[index] = int(features.subject, 16)
            self._uses[features.tokens[features.answer_positions].unique()] += 1

        usable = self.lengths > 0
        distinct = np.unique(subjects[usable])
        chosen = distinct[1::_SUBJECTS_PER_HELD_OUT][:_MOST_HELD_OUT_SUBJECTS]
        is_held_out = np.isin(subjects, chosen)
        self.training: Indices = np.flatnonzero(usable & ~is_held_out)
        self.held_out: Indices = np.flatnonzero(usable & is_held_out)
        for index in self.held_out.tolist():
            features = files[index]
            self._uses[features.tokens[features.answer_positions].unique()] -= 1

    def likeliest_tokens(self, count: int) -> Tensor:
        """The ids `[count]`, ascending, of the tokens that most training answers use.

        Ties go to lower ids, which tokenizers tend to give to commoner tokens.
        """
        return self._uses.argsort(descending=True, stable=True)[:count].sort().values

    def batches(self, tokens: int, epochs: int, seed: int) -> Iterator[list[int]]:
        """Shuffled passes over the training samples, in batches that reach `tokens`."""
        for epoch in range(epochs):
            batch, size = [], 0
            for index in np.random.default_rng([seed, epoch]).permutation(self.training):
                batch.append(int(index))
                size += int(self.lengths[index])
                if size >= tokens:
                    yield batch
                    batch, size = [], 0
            if batch:
                yield batch

    def load(self, batch: Sequence[int]) -> list[Features]:
        """With their states, which the target computes now if they were not stored."""
        target = self._target
        samples = [self.files[index] for index in batch]
        if not samples or len(samples[0].final):
            return samples
        texts = [sample.as_prompt(target) for sample in samples]
        states = zip(samples, hidden_states(target, texts, self.files.aux_layer_ids), strict=True)
        return [sample.with_states(target, aux, hidden) for sample, (hidden, aux) in states]

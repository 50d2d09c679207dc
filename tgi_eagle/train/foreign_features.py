"""Reads the feature files of SpecForge, ModelOpt and speculators. They hold text only."""

import gzip
import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.engine.states import hidden_states
from tgi_eagle.inputs.dataset.rows import digest
from tgi_eagle.loading.checkpoint import read_pickled
from tgi_eagle.loading.target import Target
from tgi_eagle.train.features import Features

_PROBED_TOKENS = 48
_MOST_ERROR = 0.2  # relative; rounding and quantised targets stay well below it


class _Stored(NamedTuple):
    tokens: Tensor
    loss_mask: Tensor | None
    aux: Tensor
    last: Tensor
    last_is_normed: bool


def _specforge(path: Path) -> _Stored:
    source = io.BytesIO(gzip.decompress(path.read_bytes())) if path.suffix == ".gz" else path
    file = read_pickled(source, path)
    return _Stored(
        tokens=file["input_ids"],
        loss_mask=file["loss_mask"],
        aux=file["aux_hidden_state"],
        last=file["hidden_state"],
        last_is_normed=True,
    )


def _modelopt(path: Path) -> _Stored:
    file = read_pickled(path, path)
    return _Stored(
        tokens=file["input_ids"],
        loss_mask=file.get("loss_mask"),
        aux=file["aux_hidden_states"],
        last=file["hidden_states"],
        last_is_normed=not file.get("hidden_states_prenorm"),
    )


def _speculators(path: Path) -> _Stored:
    file = load_file(path)
    states = file["hidden_states"]  # [rows, aux layers + 1, hidden_size]
    return _Stored(
        tokens=file["token_ids"],
        loss_mask=file.get("loss_mask"),
        aux=states[:, :-1],
        last=states[:, -1],
        last_is_normed=False,
    )


READERS: dict[str, Callable[[Path], _Stored]] = {
    "*.ckpt": _specforge,
    "*.ckpt.gz": _specforge,
    "*.pt": _modelopt,
    "hs_*.safetensors": _speculators,
}


def read_foreign(path: Path, target: Target) -> Features:
    read = next(reader for pattern, reader in READERS.items() if path.match(pattern))
    try:
        return _converted(read(path), target)
    except KeyError as error:
        raise SetupError(f"{path}: {error.args[0]} is missing") from error
    except (
        OSError,
        EOFError,
        SafetensorError,
        AttributeError,
        LookupError,
        RuntimeError,
        ValueError,
    ) as error:
        raise SetupError(f"{path}: {one_line(error)}") from error


def _converted(stored: _Stored, target: Target) -> Features:
    tokens, spec = stored.tokens.flatten().long(), target.spec
    aux, last = (states.reshape(len(tokens), -1) for states in (stored.aux, stored.last))
    if last.shape[1] != spec.hidden_size or aux.shape[1] % spec.hidden_size:
        raise ValueError(
            f"its states are {last.shape[1]} wide, and the target's {spec.hidden_size}"
        )
    if not 0 <= tokens.min() <= tokens.max() < spec.vocab_size:
        raise ValueError("it has tokens outside the target's vocabulary")
    positions = torch.arange(len(tokens))
    mask = positions > 0
    question = tokens
    if stored.loss_mask is not None:
        mask &= stored.loss_mask.flatten().bool()
        question = tokens[: int(mask.int().argmax())]
    features = Features(
        tokens=tokens,
        rotary_positions=positions.expand(3, -1),
        answer_positions=positions[mask],
        image_positions=positions[:0],
        image_embeddings=torch.empty(0, 0),
        aux=aux,
        final=last,
        subject=digest((question if len(question) > 1 else tokens).tolist()),
    )
    if stored.last_is_normed:
        return features
    return features.with_states(target, aux, last.to(target.backend.device, target.backend.dtype))


def find_aux_layer_ids(path: Path, target: Target) -> tuple[int, ...]:
    """The files do not say which states they hold, so the target recomputes a few to compare."""
    features, width = read_foreign(path, target), target.spec.hidden_size
    tokens = features.tokens[:_PROBED_TOKENS].tolist()
    placeholder = getattr(target.config, "image_token_id", None)
    if placeholder in tokens[1:]:
        tokens = tokens[: tokens.index(placeholder, 1)]
    every = range(len(target.spec.layers) + 1)
    ((_, aux),) = hidden_states(target, [features.as_prompt(target, len(tokens))], every)
    ours = aux.float().cpu().unflatten(1, (-1, width))  # [rows, aux layers, width]

    aux_layer_ids = []
    for theirs in features.aux[: len(tokens)].float().split(width, dim=1):
        errors = (ours - theirs[:, None]).norm(dim=2) / theirs.norm(dim=1, keepdim=True)
        error, layer_id = errors.median(0).values.min(0)
        if not error < _MOST_ERROR:
            raise SetupError(f"{path}: its aux states are not those of {target.model_id}")
        aux_layer_ids.append(int(layer_id))
    return tuple(aux_layer_ids)

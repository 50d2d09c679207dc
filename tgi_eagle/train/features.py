"""What the target computed for one chat, and its file."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tgi_eagle.core.errors import SetupError, one_line
from tgi_eagle.core.files import write_atomically
from tgi_eagle.core.step import RotaryPosition
from tgi_eagle.engine.encoder_queue import encode_images
from tgi_eagle.inputs.prompt import ImageItem, PlacedImage, Prompt, linear_layout
from tgi_eagle.loading.target import Target

FORMAT = "tgi-eagle-features"
FORMAT_VERSION = 1

_HEADER = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}


@dataclass(frozen=True)
class Features:
    tokens: Tensor  # [rows]
    rotary_positions: Tensor  # [3, rows]
    answer_positions: Tensor  # [answer rows], ascending from 1: the tokens that are learnt from
    image_positions: Tensor  # [image rows]
    image_embeddings: Tensor  # [image rows, hidden_size], and any columns of DeepStack
    # Online training stores these two with no rows, and computes them for each batch.
    aux: Tensor  # [rows, aux layers * hidden_size]
    final: Tensor  # [rows, hidden_size], after the target's final norm
    subject: str  # in hexadecimal; chats about the same pictures share it

    @classmethod
    def without_states(
        cls, target: Target, text: Prompt, answer_positions: list[int], subject: str
    ) -> Self:
        encode_images(target, text)
        images = [each.image.features for each in text.images if each.image.features is not None]
        positions = [text.rotary(position) for position in range(len(text.tokens))]
        return cls(
            tokens=torch.tensor(text.tokens),
            rotary_positions=torch.tensor(positions).T,
            answer_positions=torch.tensor(answer_positions, dtype=torch.int64),
            image_positions=torch.tensor(
                [i for placed in text.images for i in placed.positions], dtype=torch.int64
            ),
            image_embeddings=torch.cat(images or [torch.empty(0, 0)]).bfloat16().cpu(),
            aux=torch.empty(0, 0),
            final=torch.empty(0, 0),
            subject=subject,
        )

    def with_states(self, target: Target, aux: Tensor, hidden: Tensor) -> Self:
        """`hidden` is the last state before the final norm."""
        final = target.backend.norm(hidden.contiguous(), target.decoder.final_norm)
        return replace(self, aux=aux.bfloat16().cpu(), final=final.bfloat16().cpu())

    @property
    def question_length(self) -> int:
        """Where the first answer begins; the middle, if all of it counts as an answer."""
        first = int(self.answer_positions[0])
        return first if first > 1 else max(1, len(self.tokens) // 2)

    def as_prompt(self, target: Target, length: int | None = None) -> Prompt:
        """Its first tokens, with images that need no vision tower."""
        tokens = self.tokens[:length].tolist()
        known = [(t, h, w) for t, h, w in self.rotary_positions.T[: len(tokens)].tolist()]
        delta = max(map(max, known)) + 1 - len(tokens)

        def rotary(position: int) -> RotaryPosition:
            return known[position] if position < len(known) else linear_layout(position + delta)

        positions = self.image_positions[self.image_positions < len(tokens)].tolist()
        rows = self.image_embeddings[: len(positions)]
        image = ImageItem("", [], features=rows.to(target.backend.device, target.backend.dtype))
        images = [PlacedImage(image, positions)] if positions else []
        return Prompt(tokens, images, rotary, target.input_processor.bidirectional_spans(positions))

    def to_bytes(self) -> bytes:
        tensors = {name: getattr(self, name).contiguous() for name in _TENSORS}
        return save(tensors, metadata={**_HEADER, "subject": self.subject})

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if not _HEADER.items() <= metadata.items():
                    raise SetupError(f"{path}: not a features file of a version that we read")
                tensors = {name: file.get_tensor(name) for name in _TENSORS}
                return cls(**tensors, subject=metadata["subject"])
        except (OSError, SafetensorError) as error:
            raise SetupError(f"{path}: {one_line(error)}; delete it to capture it anew") from error


_TENSORS = [field.name for field in fields(Features) if field.name != "subject"]

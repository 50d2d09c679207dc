"""A sample on its way from the engine's thread to its file.

The writer's half uses NumPy: on a second thread, PyTorch would start a second pool of spinning
threads, and the backend's pool belongs to the step.
"""

import hashlib
from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_eagle.core.step import RotaryLayout
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.learn.recorder_window import StateWindow, to_host
from tgi_eagle.learn.traffic import LOOKBACK
from tgi_eagle.train.features import Features

Bfloat16 = NDArray[np.uint16]  # its bits

_EXPONENT = 0x7F80  # all set in an infinity or a NaN


@dataclass(frozen=True)
class PendingSample:
    """It holds nothing of the sequence's that may change, and no device memory."""

    tokens: list[int]  # from the prompt's first to the sample's last
    prompt_length: int
    start: int  # the logical position of its first row
    answer_start: int
    part: int
    adapter: int
    rotary: RotaryLayout
    image_digests: list[bytes]  # of the whole prompt
    image_positions: list[int]  # logical
    image_embeddings: list[Tensor]  # each [rows, hidden_size and any columns of DeepStack]
    states: list[Tensor]  # each [rows, (aux layers + 1) * hidden_size]
    states_start: int
    arrival: "torch.cuda.Event | torch.Event | None"  # of those tensors, from a GPU

    @classmethod
    def cut(
        cls, sequence: Sequence, window: StateWindow, answer: range, part: int, device: torch.device
    ) -> Self:
        """On the engine's thread. `answer` lies in the window, after its first row."""
        prompt, start = sequence.prompt, max(window.start, answer.start - LOOKBACK)
        for placed in prompt.images_between(start, answer.start):
            if placed.image.tiles:  # it lies in a prefix hit, and has left the feature cache
                start = min(placed.positions[-1] + 1, answer.start - 1)
        positions, embeddings = [], []
        for placed in prompt.images_between(start, answer.start):
            rows = placed.between(start, answer.start)
            assert placed.image.features is not None
            positions += placed.positions[rows]
            embeddings.append(to_host(placed.image.features[rows]))
        states, is_gpu = window.host_rows(), device.type == "cuda"
        return cls(
            tokens=sequence.tokens[: answer.stop],
            prompt_length=len(prompt.tokens),
            start=start,
            answer_start=answer.start,
            part=part,
            adapter=sequence.request.adapter,
            rotary=prompt.rotary,
            image_digests=[placed.image.digest for placed in prompt.images],
            image_positions=positions,
            image_embeddings=embeddings,
            states=states,
            states_start=window.start,
            arrival=torch.cuda.current_stream(device).record_event() if is_gpu else None,
        )

    @cached_property
    def size_bytes(self) -> int:
        tensors = self.states + self.image_embeddings
        return sum(rows.nbytes for rows in tensors) + 8 * len(self.tokens)

    @property
    def subject(self) -> str:
        """Its last picture, since earlier ones may be every request's examples; or its prompt."""
        if self.image_digests:
            return _digest(self.image_digests[-1])
        return _digest(array("q", self.tokens[: self.prompt_length]).tobytes())

    @property
    def key(self) -> str:
        """Equal only for the same answer to the same request."""
        numbers = array("q", [self.adapter, self.prompt_length, *self.tokens])
        return _digest(b"".join([numbers.tobytes(), *self.image_digests]))

    def features(self, norm_weight: NDArray[np.float32], norm_eps: float) -> Features | None:
        """On the writer's thread, given the target's final norm. None if a state is not finite."""
        if self.arrival is not None:
            self.arrival.synchronize()
        start, stop, width = self.start, len(self.tokens), len(norm_weight)
        states = _joined(self.states)[start - self.states_start : stop - self.states_start]
        if (states & _EXPONENT).max() == _EXPONENT:
            return None
        positions = np.array([self.rotary(position) for position in range(start, stop)], np.int64)
        images = _joined(self.image_embeddings) if self.image_positions else states[:0, :0]
        return Features(
            tokens=torch.from_numpy(np.array(self.tokens[start:], np.int64)),
            rotary_positions=torch.from_numpy(positions.T.copy()),
            answer_positions=torch.from_numpy(np.arange(self.answer_start, stop) - start),
            image_positions=torch.from_numpy(np.array(self.image_positions, np.int64) - start),
            image_embeddings=_tensor(images),
            aux=_tensor(states[:, :-width]),
            final=_tensor(_rms_norm(states[:, -width:], norm_weight, norm_eps)),
            subject=self.subject,
        )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _joined(parts: list[Tensor]) -> Bfloat16:
    return np.concatenate([part.view(torch.uint16).numpy() for part in parts])


def _tensor(bits: Bfloat16) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(bits)).view(torch.bfloat16)


def _rms_norm(bits: Bfloat16, weight: NDArray[np.float32], eps: float) -> Bfloat16:
    rows = (bits.astype(np.uint32) << 16).view(np.float32)
    rows *= 1 / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + eps)
    rows *= weight
    wide = rows.view(np.uint32)
    wide += 0x7FFF + (wide >> 16 & 1)  # to the nearest, and ties to even
    return (wide >> 16).astype(np.uint16)

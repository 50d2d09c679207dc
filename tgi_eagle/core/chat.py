"""Chat messages, whatever form their images are in."""

from dataclasses import dataclass
from typing import Generic, TypeVar

AnyImage = TypeVar("AnyImage")


@dataclass(frozen=True)
class Message(Generic[AnyImage]):
    role: str
    parts: list[str | AnyImage]

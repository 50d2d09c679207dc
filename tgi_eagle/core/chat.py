"""Chat messages, whatever form their images are in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

AnyImage = TypeVar("AnyImage")


@dataclass(frozen=True)
class Message(Generic[AnyImage]):
    role: str
    parts: list[str | AnyImage]
    extra: Mapping[str, Any] = field(default_factory=dict)  # such as `name` and `tool_calls`

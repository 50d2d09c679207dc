"""What a layout reads from, and what it consists of."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.weights import StoredTensor

Settings = dict[str, Any]
Fields = dict[str, Any]  # of one of our configs


@dataclass
class Source:
    settings: Settings  # config.json
    tensors: dict[str, StoredTensor]
    target: DecoderSpec
    assumptions: list[tuple[str, str]] = field(default_factory=list)  # a field, and the reason

    def assume(self, name: str, value: object, reason: str) -> Fields:
        self.assumptions.append((name, f"{name} is {value}, since {reason}"))
        return {name: value}

    def rename(self, renames: Mapping[str, str]) -> None:
        """Applies each pattern, in order, to the start of every tensor's name."""
        for pattern, replacement in renames.items():
            self.tensors = {
                re.sub(f"^{pattern}", replacement, n): t for n, t in self.tensors.items()
            }

    def drop(self, pattern: str) -> None:
        self.tensors = {n: t for n, t in self.tensors.items() if not re.fullmatch(pattern, n)}

    def count(self, pattern: str) -> int:
        """One more than the highest number that the pattern's group finds in a tensor's name."""
        matches = (re.match(pattern, name) for name in self.tensors)
        return 1 + max((int(match[1]) for match in matches if match), default=-1)

    def target_fields(self, model_id: object = None) -> Fields:
        """For files that say next to nothing about their target."""
        return {
            "target_model_id": model_id or "",
            "target_layers": len(self.target.layers),
            "target_hidden_size": self.target.hidden_size,
            "vocab_size": self.target.vocab_size,
            "draft_vocab_size": self.target.vocab_size,
        }


class DraftLayout(NamedTuple):
    name: str
    claims: Callable[[Settings], bool]
    read: Callable[[Source], Fields]  # also gives the source's tensors our names


def has_architecture(settings: Settings, *names: str) -> bool:
    return any(settings.get("architectures") == [name] for name in names)

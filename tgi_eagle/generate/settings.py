"""What `tgi-eagle generate` asks of every answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GenerateSettings:
    max_new_tokens: int
    temperature: float
    seed: int | None
    system: str | None
    schema: str | None  # JSON

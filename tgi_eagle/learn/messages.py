"""What a shard and its learner tell each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.learn.schedule import Schedule
from tgi_eagle.learn.speed import CostModel


class Incumbent(NamedTuple):
    """What is serving. With neither of the first two, it is judged by its live counts."""

    draft: Draft | None  # if it is of a learnable kind, and reads the stored states
    is_lookup: bool
    origin: str
    learnt_tokens: int = 0
    files: str = ""  # its hash, if it was learnt


@dataclass(frozen=True)
class Job:
    """The shard's first message. Each later one answers a `Judged`, with `Incumbent.files`."""

    options: ModelOptions  # with the backend named, and the model as a folder
    model_name: str  # for the draft's config
    folder: Path
    aux_layer_ids: tuple[int, ...]
    incumbent: Incumbent
    costs: CostModel
    schedule: Schedule
    gpu_bytes: int


class Training(NamedTuple):
    is_training: bool


class Judged(NamedTuple):
    """A candidate is in the folder, and the learner awaits the verdict."""


class Problem(NamedTuple):
    """For the shard's log."""

    text: str

"""The folder that `--learn` names, and how its draft is replaced.

config.json, model.safetensors   an ordinary draft
learnt.json                      says that it was learnt here, and from what
traffic/                         the store
learner/checkpoint.pt            from which the learner resumes
learner/candidate/               those three files, awaiting the shard's verdict
learner/promoted/                the same, while they move up
previous-N/                      a draft that was replaced by one of another origin
"""

import json
import logging
import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.checkpoint import WEIGHTS, load_draft, save_draft
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.files import hash_draft
from tgi_eagle.learn.private_files import make_private_folder, write_private_file
from tgi_eagle.learn.speed import Score
from tgi_eagle.loading.stored import StoredModel

logger = logging.getLogger(__name__)

_CONFIG = "config.json"
_RECORD = "learnt.json"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    files: str = ""  # `hash_draft` of the draft that this describes
    origin: str  # a hash of what learning began with
    learnt_tokens: int
    score: Score  # on held-out traffic
    rival_score: Score | None  # of what was serving, on the same traffic, if it can be replayed


class LearningFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.traffic = path / "traffic"
        self.work = path / "learner"
        self.checkpoint = self.work / "checkpoint.pt"
        self.candidate = self.work / "candidate"
        self._unfinished = self.work / "unfinished"
        self._promoted = self.work / "promoted"

    @property
    def has_draft(self) -> bool:
        return (self.path / _CONFIG).exists()

    def record(self) -> Record | None:
        """None unless the draft that is here now was learnt here."""
        return _matching_record(self.path)

    def write_candidate(self, draft: Draft, record: Record) -> str:
        """It appears whole or not at all. Returns its hash."""
        self.remove_candidate()
        try:
            make_private_folder(self.work)
            make_private_folder(self._unfinished)
            save_draft(draft, self._unfinished)
            for name in (_CONFIG, WEIGHTS):
                (self._unfinished / name).chmod(0o600)
            record = record.model_copy(update={"files": hash_draft(self._unfinished)})
            content = json.dumps(record.model_dump(), indent=2) + "\n"
            write_private_file(self._unfinished / _RECORD, content.encode())
            self._unfinished.rename(self.candidate)
        finally:
            shutil.rmtree(self._unfinished, ignore_errors=True)
        return record.files

    def read_candidate(self, target: StoredModel) -> tuple[Draft, Record]:
        if (record := _matching_record(self.candidate)) is None:
            raise SetupError(f"its files are damaged, since {_RECORD} does not match them")
        return load_draft(self.candidate, target), record

    def remove_candidate(self) -> None:
        shutil.rmtree(self.candidate, ignore_errors=True)

    def promote_candidate(self) -> None:
        """Once the first rename is done, `finish_promotion` can complete it after any failure."""
        self.finish_promotion()
        old, new = self.record(), _matching_record(self.candidate)
        if self.has_draft and not (old and new and old.origin == new.origin):
            self._keep_previous()
        self.candidate.rename(self._promoted)
        self.finish_promotion()

    def finish_promotion(self) -> None:
        """From round to round the config stays the same, so one rename changes the draft."""
        if not self._promoted.exists():
            return
        # The config marks a folder as a draft, so in an empty one it must follow the weights.
        for name in (WEIGHTS, _CONFIG, _RECORD):
            with suppress(FileNotFoundError):  # it moved before a kill
                (self._promoted / name).replace(self.path / name)
        shutil.rmtree(self._promoted)

    def _keep_previous(self) -> None:
        """It stays in place too, until it is replaced."""
        shutil.rmtree(self._unfinished, ignore_errors=True)
        make_private_folder(self._unfinished)
        for name in filter(lambda name: (self.path / name).exists(), (_CONFIG, WEIGHTS)):
            try:
                os.link((self.path / name).resolve(), self._unfinished / name)
            except OSError:  # some file systems have no links
                write_private_file(self._unfinished / name, (self.path / name).read_bytes())
        places = (self.path / f"previous-{number}" for number in count(1))
        backup = self._unfinished.rename(next(place for place in places if not place.exists()))
        logger.warning("The draft that was in %s is now in %s", self.path, backup)


def _matching_record(folder: Path) -> Record | None:
    try:
        record = Record.model_validate_json((folder / _RECORD).read_bytes())
        return record if record.files == hash_draft(folder) else None
    except (OSError, ValidationError):
        return None

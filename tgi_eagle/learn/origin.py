"""What a learning shard serves at first: the draft in its folder, or the one that is named."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import LOOKUP, NO_DRAFT, SELF_DRAFT, ModelOptions
from tgi_eagle.drafts.checkpoint import holds_other_model
from tgi_eagle.drafts.files import hash_draft
from tgi_eagle.drafts.matching import is_draft_for
from tgi_eagle.engine.builder import resolved
from tgi_eagle.inputs.dataset.rows import digest
from tgi_eagle.learn.folder import LearningFolder, Record
from tgi_eagle.learn.private_files import FolderLock
from tgi_eagle.loading.checkpoint import Checkpoint
from tgi_eagle.loading.stored import StoredModel

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    options: ModelOptions
    origin: str  # a hash of what learning began with
    record: Record | None  # if the learnt draft serves


def learnt_name(options: ModelOptions) -> str:
    return f"learnt in {options.learn}"


def choose_start(options: ModelOptions, folder: LearningFolder) -> Start:
    if options.draft == NO_DRAFT or options.speculate == 0:
        raise SetupError("--learn makes a draft, which --draft none and --speculate 0 never use")
    try:
        _recover(folder)
        return _choose(options, folder)
    except OSError as error:
        raise SetupError(f"--learn {folder.path} cannot be used: {error.strerror}") from error


def check_target(folder: LearningFolder, target: StoredModel) -> None:
    """Refuses a folder whose draft is another model's, even one of the same shape."""
    if not folder.has_draft:
        return
    config = Checkpoint(folder.path).read_json("config.json")
    fingerprint = config.get("target_fingerprint")
    if fingerprint and is_draft_for(target, fingerprint, folder.path) is False:
        raise SetupError(
            f"{folder.path} holds a draft for {config.get('target_model_id')}, whose weights are "
            f"not those of {target.model_id}; choose another --learn"
        )


def _names_own_folder(options: ModelOptions, folder: LearningFolder) -> bool:
    return bool(options.draft) and Path(str(options.draft)).expanduser().resolve() == folder.path


def origin_of(options: ModelOptions) -> str:
    """Of learning that would begin now, from the draft that these options choose."""
    draft = str(resolved(options).draft)
    content = draft if draft in (LOOKUP, SELF_DRAFT) else hash_draft(Path(draft))
    return digest([content, list(options.draft_override)])


def _recover(folder: LearningFolder) -> None:
    if not folder.path.exists():
        return
    lock = FolderLock(folder.path)
    lock.hold()
    try:
        folder.finish_promotion()
    finally:
        lock.release()
    if holds_other_model(folder.path):
        raise SetupError(
            f"{folder.path} holds a model, or a draft in another layout than ours; give --learn "
            "a folder of its own"
        )


def _choose(options: ModelOptions, folder: LearningFolder) -> Start:
    record, own = folder.record(), str(folder.path)
    if record is None:
        if folder.has_draft and not options.draft:
            options = replace(options, draft=own, draft_name=options.learn)
        return Start(options, origin_of(options), None)
    learnt = replace(options, draft=own, draft_name=learnt_name(options))
    if _names_own_folder(options, folder) or not options.draft:
        return Start(learnt, record.origin, record)
    if (origin := origin_of(options)) == record.origin:
        return Start(replace(learnt, draft_override=()), origin, record)
    logger.warning(
        "The draft in %s was not learnt from this --draft, so learning starts over. "
        "Leave out --draft to go on with it",
        folder.path,
    )
    return Start(options, origin, None)

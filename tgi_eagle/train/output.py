"""The folder that a run writes its draft to."""

import hashlib
import logging
from itertools import count
from pathlib import Path

from tgi_eagle.drafts.checkpoint import WEIGHTS, save_draft
from tgi_eagle.drafts.draft import Draft

logger = logging.getLogger(__name__)


def replace_draft(draft: Draft, out: Path, own: str) -> str:
    """Returns the hash of the new weights. `own` is that of the run's last ones, if it has any.

    Any other draft that is there may have taken hours, so it moves to a folder of its own.
    """
    backup = None
    if weights_hash(out) not in ("", own):
        candidates = (out / f"previous-{number}" for number in count(1))
        backup = next(path for path in candidates if not path.exists())
    save_draft(draft, out, backup)
    if backup:
        logger.warning("The draft that was in %s is now in %s", out, backup)
    return weights_hash(out)


def weights_hash(folder: Path) -> str:
    """Empty if it holds no draft."""
    if not (folder / WEIGHTS).is_file():
        return ""
    with (folder / WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

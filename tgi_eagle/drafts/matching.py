"""Whether a draft was trained for a target, or for the model that it is a quantised copy of."""

from pathlib import Path

from tgi_eagle.loading.stored import StoredModel

# Beside a shipped draft: the `embeddings_fingerprint` of each model that it serves, one a line.
# The fingerprint in its config covers every matrix, so no quantised copy has it.
TARGET_EMBEDDINGS = "target_embeddings.txt"


def is_draft_for(target: StoredModel, fingerprint: str, folder: Path) -> bool | None:
    """For the draft in `folder`, whose config has `fingerprint`. None if it cannot be told."""
    if target.has_fingerprint(fingerprint):
        return True
    if target.quantization is None or target.quantization.changes_basis:
        return False
    if not (path := folder / TARGET_EMBEDDINGS).is_file():
        return None
    return target.embeddings_fingerprint.encode() in path.read_bytes().split()

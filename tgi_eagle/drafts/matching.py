"""Whether a draft was trained for a target, or for the model that it is a quantised copy of."""

from pathlib import Path

from tgi_eagle.loading.stored import StoredModel

# Beside a shipped draft, a line for each model that it serves: its `fingerprint`, its
# `embeddings_fingerprint`, which a quantised copy keeps, and its name.
TARGET_FINGERPRINTS = "target_fingerprints.txt"


def is_draft_for(target: StoredModel, fingerprint: str, folder: Path) -> bool | None:
    """For the draft in `folder`, whose config has `fingerprint`. None if it cannot be told."""
    path = folder / TARGET_FINGERPRINTS
    listed = path.read_bytes().split() if path.is_file() else []
    if target.has_fingerprint(fingerprint) or target.fingerprint.encode() in listed:
        return True
    if target.quantization is None or target.quantization.changes_basis:
        return False
    return target.embeddings_fingerprint.encode() in listed if listed else None

"""The files that make up a draft, in any layout. Its folder may also hold a trainer's logs."""

import hashlib
from pathlib import Path

_PATTERNS = (
    "config.json",
    "*.index.json",
    "model*.safetensors",
    "pytorch_model*.bin",
    "gptq_model*.safetensors",
    "medusa_lm_head*",
    "mask_embedding.pt",  # so that a copy is refused as the folder is
)


def draft_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in _PATTERNS for path in folder.glob(pattern)})


def hash_draft(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, draft_files(folder)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]

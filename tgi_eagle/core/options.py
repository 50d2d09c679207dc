"""The settings of a served model, free of heavy imports so that any process can hold them."""

from dataclasses import dataclass, replace
from typing import Self

DEFAULT_SPECULATE = 4  # with the root, the most rows that the CPU kernels verify in one tile
MAX_SPECULATE = 63
NO_DRAFT = "none"
DEFAULT_IMAGE_CACHE_MIB = 256


@dataclass(frozen=True)
class ModelOptions:
    model_id: str
    revision: str | None = None
    dtype: str | None = None
    backend: str | None = None
    max_image_edge: int | None = None
    draft: str | None = None  # a folder, a Hub id or NO_DRAFT; None: the shipped one, if any
    speculate: int | None = None
    max_batch_total_tokens: int | None = None
    max_batch_size: int | None = None
    prefix_caching: bool = True
    image_cache_mib: int = DEFAULT_IMAGE_CACHE_MIB
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0
    max_step_seconds: int = 600  # beyond this, the shard counts as stuck

    def without_draft(self) -> Self:
        """The baseline for comparisons. A loaded draft costs a little even when it is not asked."""
        return replace(self, draft=NO_DRAFT, speculate=None)

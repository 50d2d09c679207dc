"""The settings of a served model, free of heavy imports so that any process can hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

USUAL_SPECULATE = 7  # the tree size at which drafts are compared
AUTO_SPECULATE = 31  # the most nodes a sequence under `auto`
MAX_SPECULATE = 63
MAX_GRAPH_ROWS = 1024  # a larger step is long enough to hide its launches
NO_DRAFT = "none"
LOOKUP = "lookup"
SELF_DRAFT = "self"
DEFAULT_IMAGE_CACHE_MIB = 256


def default_aux_layer_ids(layers: int) -> tuple[int, ...]:
    """EAGLE-3's usual aux layers. A very shallow target gets its first, middle and last states."""
    if layers < 7:
        return (0, (layers + 1) // 2, layers)
    return (2, layers // 2, layers - 3)


def default_graph_sizes(most: int) -> tuple[int, ...]:
    """Sizes to pad to, up to `most`: powers of two, then steps of 8, then of a quarter at most."""
    sizes, size = [], 1
    while size < (last := min(most, MAX_GRAPH_ROWS)):
        sizes.append(size)
        size += size if size < 16 else max(8, 2 ** (size.bit_length() - 3))
    return (*sizes, last)


@dataclass(frozen=True)
class ModelOptions:
    model_id: str = ""  # empty for the default model
    revision: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    backend: str | None = None
    max_image_edge: int | None = None
    video_fps: float | None = None  # None: as the checkpoint's video processor has it
    video_max_frames: int | None = None
    draft: str | None = None  # a folder, a Hub id, LOOKUP or NO_DRAFT; None: the shipped one
    draft_name: str | None = None  # what to call it, once `draft` has become a folder
    speculate: int | None = None  # draft nodes a step; None: as many as pay
    tree: str | None = None  # a fixed one, as JSON
    draft_override: Sequence[str] = ()
    num_shard: int = 1
    lora_adapters: str | None = None  # in TGI's spelling
    kv_cache_dtype: str | None = None
    cuda_graphs: Sequence[int] | None = None  # batch sizes; None: all that can come
    cuda_memory_fraction: float = 1.0
    max_batch_total_tokens: int | None = None
    fills_memory: bool = False  # on a GPU, the cache takes all that is free, as a server's should
    max_batch_size: int | None = None
    max_concurrent_requests: int = 128  # that a router admits; it only sizes the CUDA graphs
    prefix_caching: bool = True
    image_cache_mib: int = DEFAULT_IMAGE_CACHE_MIB
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0
    max_step_seconds: int = 600  # beyond this, the shard counts as stuck
    learn: str | None = None  # the folder in which a shard learns a draft from its traffic
    learn_max_gib: float = 4.0  # of stored traffic
    learn_max_days: float = 7.0

    def __post_init__(self) -> None:
        if self.cuda_graphs is not None:
            object.__setattr__(self, "cuda_graphs", tuple(self.cuda_graphs))
        object.__setattr__(self, "draft_override", tuple(self.draft_override or ()))

    @property
    def graph_sizes(self) -> tuple[int, ...]:
        """The batch sizes whose steps a GPU captures, ascending."""
        if self.cuda_graphs is not None:
            return tuple(
                sorted({min(size, MAX_GRAPH_ROWS) for size in self.cuda_graphs if size > 0})
            )
        return default_graph_sizes(self.max_batch_size or self.max_concurrent_requests)

    def without_draft(self) -> Self:
        """The baseline for comparisons. A loaded draft costs a little even when it is not asked."""
        return replace(self, draft=NO_DRAFT, speculate=None, tree=None, draft_override=())

"""The sizes that an engine works within."""

from dataclasses import dataclass

from tgi_eagle.core.errors import RequestError
from tgi_eagle.core.layer_groups import LayerGroups
from tgi_eagle.core.options import MAX_SPECULATE
from tgi_eagle.engine.request import Request

USUAL_CACHE_TOKENS = 16_384
GPU_PREFILL_TOKENS = 4096
_USUAL_IMAGE_SPAN = 256  # Gemma3's; a chunk may run so far past its budget


@dataclass(frozen=True)
class SetAside:
    """Memory that the KV cache leaves for drafts that are swapped in, and for a learner."""

    draft_slot_bytes: int = 0  # a later draft's `slot_bytes`, in place of the first one's
    draft_weight_bytes: int = 0  # the most that a later draft's weights may take on a GPU
    device_bytes: int = 0  # for the learner, and for two drafts' weights during a swap


NOTHING_ASIDE = SetAside()


@dataclass(frozen=True)
class Limits:
    cache_tokens: int  # the size of the KV cache, in tokens that every layer keeps
    max_total_tokens: int  # of one request, prompt and answer
    speculate: int = 0  # draft nodes a step: the default, and the most that a request may ask for
    max_prefill_tokens: int = 256  # of chunked prefill; running answers wait for each chunk
    max_batch_size: int | None = None
    prefix_caching: bool = True
    fills_memory: bool = False  # the cache takes what the largest step leaves, so follows its size
    cuda_graphs: tuple[int, ...] = ()  # the batch sizes whose steps a GPU captures
    max_drafted: int = MAX_SPECULATE  # the most nodes that a draft is asked for, lookup aside
    layer_groups: LayerGroups | None = None  # the decoder's, to let a request exceed `cache_tokens`
    set_aside: SetAside = NOTHING_ASIDE

    @property
    def longest(self) -> int:
        """The most tokens of one request."""
        return self._longest(_USUAL_IMAGE_SPAN)

    def check(self, request: Request) -> None:
        """A request that passes fits in the cache alone, so it will finish."""
        image_span = max([_USUAL_IMAGE_SPAN, *map(len, request.prompt.bidirectional)])
        prompt, limit = len(request.prompt.tokens), self._longest(image_span)
        if prompt + request.max_new_tokens > limit:
            raise RequestError(
                f"{prompt} prompt tokens and {request.max_new_tokens} new tokens "
                f"exceed the limit of {limit} total tokens"
            )
        if request.speculate is not None and not 0 <= request.speculate <= self.speculate:
            raise RequestError(
                f"`speculate` must be from 0 to the server's {self.speculate}, "
                f"not {request.speculate}"
            )

    def _longest(self, image_span: int) -> int:
        fits = self.cache_tokens
        if self.layer_groups is not None:
            fits = self.layer_groups.longest(fits, chunk=self.max_prefill_tokens + image_span)
        return min(self.max_total_tokens, fits)


def default_cache_tokens(context_length: int, slot_bytes: int, free_bytes: int) -> int:
    """Room for one whole context or a good batch, if there is the memory."""
    return max(1, min(max(context_length, USUAL_CACHE_TOKENS), free_bytes // slot_bytes))

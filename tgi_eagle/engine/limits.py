"""The sizes that an engine works within."""

from dataclasses import dataclass

from tgi_eagle.core.errors import RequestError
from tgi_eagle.engine.request import Request

_USUAL_CACHE_TOKENS = 16_384


@dataclass(frozen=True)
class Limits:
    cache_tokens: int  # the size of the KV cache
    max_total_tokens: int  # of one request, prompt and answer
    speculate: int = 0  # draft nodes a step: the default, and the most that a request may ask for
    max_prefill_tokens: int = 256  # of chunked prefill; running answers wait for each chunk
    max_batch_size: int | None = None
    prefix_caching: bool = True
    fills_memory: bool = False  # the cache takes what the largest step leaves, so follows its size
    cuda_graphs: tuple[int, ...] = ()  # the batch sizes whose steps a GPU captures

    @property
    def longest(self) -> int:
        return min(self.max_total_tokens, self.cache_tokens)

    def check(self, request: Request) -> None:
        prompt, limit = len(request.prompt.tokens), self.longest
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


def default_cache_tokens(context_length: int, slot_bytes: int, free_bytes: int) -> int:
    """Room for one whole context or a good batch, if there is the memory."""
    return max(1, min(max(context_length, _USUAL_CACHE_TOKENS), free_bytes // slot_bytes))

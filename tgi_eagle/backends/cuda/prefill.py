"""A step's chunks of prompts, on flash attention. Its other rows go to the paged kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.backends.base import AttentionSpec
from tgi_eagle.backends.cuda.flash import varlen_attention
from tgi_eagle.backends.cuda.kernels.gather import gather
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Chain, Step

# One call gathers at most so many keys for each row of the step, or else one sequence's.
_GATHERED_KEYS_PER_ROW = 4


@dataclass
class Chunk:
    """One sequence's consecutive chains."""

    owner: int
    first_row: int
    start: int  # logical positions
    stop: int
    spans: list[range] = field(default_factory=list)  # whose rows see each other

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + self.stop - self.start)


def flash_chunks(step: Step, min_rows: int) -> list[Chunk]:
    """The long ones and, if there are any, all that have no cached prefix."""
    chunks = _chunks(step.chains)
    if all(len(chunk.rows) < min_rows for chunk in chunks):
        return []
    return [c for c in chunks if len(c.rows) >= min_rows or c.start == step.prefix_start]


def _chunks(chains: Iterable[Chain]) -> list[Chunk]:
    chunks: list[Chunk] = []
    follower = None  # where a chain would begin that continues the last one
    for owner, first_row, rows, start, bidirectional in chains:
        if (owner, first_row, start) != follower:
            chunks.append(Chunk(owner, first_row, start, start))
        chunks[-1].stop += rows
        if bidirectional and rows > 1:  # a span's last row is causal anyway
            chunks[-1].spans.append(range(start, start + rows))
        follower = (owner, first_row + rows, start + rows)
    return chunks


class _Span(NamedTuple):
    """An image, within a call's queries and keys."""

    queries: slice
    keys: slice
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor


class _Call(NamedTuple):
    """Chunks in adjacent rows, which flash attention takes together."""

    rows: slice
    has_prefix: bool  # whether it sees keys from before this step
    max_rows: int
    key_counts: list[int]
    owners: Tensor
    key_starts: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    spans: list[_Span]


class Prefill:
    def __init__(
        self,
        step: Step,
        cache: KVCache,
        chunks: Sequence[Chunk],
        upload: Callable[[Tensor], Tensor],
        use_flash_attn: bool,
    ) -> None:
        self._step, self._cache, self._chunks = step, cache, chunks
        self._upload, self._use_flash_attn = upload, use_flash_attn
        self._calls: dict[int | None, list[_Call]] = {}  # by window

    def __call__(self, heads: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        """From `[rows, heads + 2 * kv_heads, head_dim]` to `[rows, heads, head_dim]`.

        Rows outside its chunks are left unwritten.
        """
        if spec.window not in self._calls:
            self._calls[spec.window] = self._prepare(spec.window)
        calls = self._calls[spec.window]
        if calls[0].rows == slice(0, len(heads)):
            return self._attend(calls[0], heads, layer, spec)
        attended = heads.new_empty(len(heads), spec.heads, spec.head_dim)
        for call in calls:
            attended[call.rows] = self._attend(call, heads[call.rows], layer, spec)
        return attended

    def _attend(self, call: _Call, heads: Tensor, layer: int, spec: AttentionSpec) -> Tensor:
        queries, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        # A coarser cache is always read, so that where a prompt is cut changes nothing.
        if call.has_prefix or self._cache.dtype != heads.dtype:
            sequences = (call.owners, call.key_starts, call.cu_seqlens_k, call.key_counts)
            keys, values = gather(self._step, self._cache, layer, *sequences, heads.dtype)
        attend = partial(
            varlen_attention,
            scale=spec.scale,
            window=spec.window,
            use_flash_attn=self._use_flash_attn,
        )
        attended = attend(
            queries,
            keys,
            values,
            call.cu_seqlens_q,
            call.cu_seqlens_k,
            max_q=call.max_rows,
            max_k=max(call.key_counts),
            causal=True,
        )
        # A call is causal for all its rows or for none, so an image's are done again.
        for span in call.spans:
            attended[span.queries] = attend(
                queries[span.queries],
                keys[span.keys],
                values[span.keys],
                span.cu_seqlens_q,
                span.cu_seqlens_k,
                max_q=_length(span.queries),
                max_k=_length(span.keys),
                causal=False,
            )
        return attended

    def _prepare(self, window: int | None) -> list[_Call]:
        def earliest(position: int) -> int:
            """The first key that a row sees."""
            return max(self._step.prefix_start, 0 if window is None else position + 1 - window)

        groups = self._groups([chunk.stop - earliest(chunk.start) for chunk in self._chunks])
        layouts = [_layout(group, earliest) for group in groups]
        lists = [numbers for layout in layouts for numbers in layout.lists]
        packed = torch.tensor([number for each in lists for number in each], dtype=torch.int32)
        tensors = iter(self._upload(packed).split([len(numbers) for numbers in lists]))
        return [
            _Call(
                rows=slice(group[0].rows.start, group[-1].rows.stop),
                has_prefix=any(earliest(chunk.start) < chunk.start for chunk in group),
                max_rows=max(len(chunk.rows) for chunk in group),
                key_counts=layout.key_counts,
                owners=next(tensors),
                key_starts=next(tensors),
                cu_seqlens_q=next(tensors),
                cu_seqlens_k=next(tensors),
                spans=[_Span(*span, next(tensors), next(tensors)) for span in layout.spans],
            )
            for group, layout in zip(groups, layouts, strict=True)
        ]

    def _groups(self, key_counts: list[int]) -> list[list[Chunk]]:
        limit = max(*key_counts, _GATHERED_KEYS_PER_ROW * len(self._step.tokens))
        groups: list[list[Chunk]] = []
        room = 0
        for chunk, keys in zip(self._chunks, key_counts, strict=True):
            if keys > room or groups[-1][-1].rows.stop != chunk.first_row:
                groups.append([])
                room = limit
            groups[-1].append(chunk)
            room -= keys
        return groups


class _Layout(NamedTuple):
    key_counts: list[int]
    spans: list[tuple[slice, slice]]  # queries and keys
    lists: list[list[int]]  # to upload: the tensors of a `_Call`, in order


def _layout(group: list[Chunk], earliest: Callable[[int], int]) -> _Layout:
    key_starts = [earliest(chunk.start) for chunk in group]
    key_counts = [chunk.stop - start for chunk, start in zip(group, key_starts, strict=True)]
    cu_seqlens_q = [0, *accumulate(len(chunk.rows) for chunk in group)]
    cu_seqlens_k = [0, *accumulate(key_counts)]
    lists = [[chunk.owner for chunk in group], key_starts, cu_seqlens_q, cu_seqlens_k]
    spans = []
    for index, chunk in enumerate(group):
        # From a logical position, to its place among the call's queries and among its keys.
        to_query = cu_seqlens_q[index] - chunk.start
        to_key = cu_seqlens_k[index] - key_starts[index]
        for span in chunk.spans:
            keys = slice(earliest(span.start) + to_key, span.stop + to_key)
            spans.append((slice(span.start + to_query, span.stop + to_query), keys))
            lists += [[0, len(span)], [0, _length(keys)]]
    return _Layout(key_counts, spans, lists)


def _length(part: slice) -> int:
    return int(part.stop - part.start)

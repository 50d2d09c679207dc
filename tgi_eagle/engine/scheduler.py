"""The scheduler: continuous batching with chunked prefill, fair to short and to long prompts.

Pages go to the oldest requests first. A step then has every running answer, and one slice of
prefill: a part of a tile, a chunk of one prompt, or as many whole prompts as fit the budget. The
least work goes first, but once others have had a slice, the next is the oldest prompt's.

On a GPU the tower runs beside the steps, so tiles take no slice: all prompts ask for their next
images at once, and the slice goes to those that have theirs.
"""

from collections import deque
from typing import NamedTuple

from tgi_eagle.engine.encoder_queue import EncoderQueue
from tgi_eagle.engine.kv_cache_manager import KVCacheManager, next_chunk
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.inputs.prompt import PlacedImage


class Work(NamedTuple):
    sequence: Sequence
    tokens: int  # a chunk of the prompt, or the root of a tree
    nodes: int  # draft nodes below that root


class Scheduler:
    def __init__(self, kv_cache: KVCacheManager, encoder_queue: EncoderQueue) -> None:
        self._kv_cache = kv_cache
        self._encoder_queue = encoder_queue
        self._overtaking_tokens = 0  # of prefill, since the oldest prompt last had any
        self._retries: deque[set[Sequence]] = deque()

    def schedule(self, queue: list[Sequence], limits: Limits) -> list[Work]:
        """`queue` has the oldest first. An image's slice goes to the encoder queue."""
        admitted = self._admit(queue, limits.max_batch_size)
        ready = [sequence for sequence in admitted if not sequence.is_blocked()]
        while self._retries:
            half = self._retries.popleft()
            if retried := [sequence for sequence in ready if sequence in half]:
                ready = retried
                break
        work = [Work(each, 1, self._allocate_tree(each)) for each in ready if each.is_decoding]
        prefilling = [sequence for sequence in ready if not sequence.is_decoding]
        if self._kv_cache.backend.is_async:
            prefilling = self._submit_images(prefilling, limits.max_prefill_tokens)
        if prefilling:
            work += self._schedule_prefill(prefilling, limits.max_prefill_tokens)
        return work

    def retry_in_halves(self, work: list[Work]) -> None:
        """Each of the next two steps has one half of these sequences."""
        sequences, middle = [item.sequence for item in work], len(work) // 2
        self._retries.extendleft([set(sequences[middle:]), set(sequences[:middle])])

    def _admit(self, queue: list[Sequence], max_batch_size: int | None) -> list[Sequence]:
        """Those that have pages for all their tokens."""
        admitted: list[Sequence] = []
        last_pages: set[bytes] = set()  # the hash of each admitted prompt's
        for index, sequence in enumerate(queue[:max_batch_size]):
            if not sequence.is_decoding:
                self._kv_cache.reuse_prefix(sequence)
                hashes = self._kv_cache.reusable_hashes(sequence)
                if hashes and not self._kv_cache.pool.is_published(hashes[-1]):
                    if hashes[-1] in last_pages:
                        continue  # as with `n` choices: an older one is computing its pages
                    last_pages.add(hashes[-1])
            if not self._allocate_or_preempt(sequence, queue, index):
                break
            admitted.append(sequence)
        return admitted

    def _allocate_or_preempt(self, sequence: Sequence, queue: list[Sequence], index: int) -> bool:
        while not self._kv_cache.allocate(sequence):
            younger = [other for other in queue[index + 1 :] if other.table.pages]
            if not younger:
                return False
            self._kv_cache.preempt(younger[-1])
        return True

    def _allocate_tree(self, sequence: Sequence) -> int:
        """After admission, so that speculation never takes a page that a sequence needs."""
        nodes = sequence.draft_nodes if sequence.remaining > 1 else 0
        return nodes if self._kv_cache.allocate(sequence, nodes) else 0

    def _submit_images(self, prefilling: list[Sequence], budget: int) -> list[Sequence]:
        """Returns those whose next chunk waits for none."""
        waiting = {each: images for each in prefilling if (images := _awaited_images(each, budget))}
        runnable = [sequence for sequence in prefilling if sequence not in waiting]
        # The encoder queue serves images in the order that they first came, so none starves.
        for sequence in sorted(waiting, key=lambda each: _work_left(each, budget)):
            for placed in waiting[sequence]:
                self._encoder_queue.submit(sequence, placed)
        for sequence in runnable:  # the tower works one chunk ahead
            for placed in _awaited_images(sequence, 2 * budget):
                self._encoder_queue.submit(sequence, placed)
        return runnable

    def _schedule_prefill(self, prefilling: list[Sequence], budget: int) -> list[Work]:
        left = {sequence: _work_left(sequence, budget) for sequence in prefilling}
        oldest, order = prefilling[0], sorted(prefilling, key=left.__getitem__)
        # A new prompt that one step can finish may pass even when it is the oldest's turn, or it
        # would wait for two slices. A flood of them may not.
        is_new = order[0].num_computed_tokens == order[0].reused_prompt_tokens
        patience = 2 * budget if is_new and left[order[0]] <= budget else budget
        if self._overtaking_tokens >= patience:
            order.remove(oldest)
            order.insert(0, oldest)

        first, tokens = order[0], next_chunk(order[0], budget)
        if images := _awaited_images(first, budget):
            self._encoder_queue.submit(first, images[0])
            work, served, spent = [], [first], budget
        else:
            work, spent = [Work(first, tokens, 0)], tokens
            for sequence in order[1:]:
                if spent + left[sequence] <= budget:
                    work.append(Work(sequence, sequence.num_uncomputed_tokens, 0))
                    spent += left[sequence]
            served = [item.sequence for item in work]
        self._overtaking_tokens = 0 if oldest in served else self._overtaking_tokens + spent
        return work


def _work_left(sequence: Sequence, budget: int) -> int:
    """In tokens, of which a tile counts as a whole budget."""
    images = _unencoded_images(sequence, stop=len(sequence.tokens))
    return sequence.num_uncomputed_tokens + budget * sum(len(each.image.tiles) for each in images)


def _awaited_images(sequence: Sequence, budget: int) -> list[PlacedImage]:
    """Those of its next chunk and of one token further, since the draft reads one ahead."""
    stop = sequence.num_computed_tokens + next_chunk(sequence, budget) + 1
    return _unencoded_images(sequence, stop)


def _unencoded_images(sequence: Sequence, stop: int) -> list[PlacedImage]:
    images = sequence.prompt.images_between(sequence.num_computed_tokens, stop)
    return [placed for placed in images if placed.image.tiles]

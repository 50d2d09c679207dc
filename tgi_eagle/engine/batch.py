"""The rows of one pass, sequence by sequence, and the step that describes them."""

from dataclasses import dataclass

from torch import Tensor

from tgi_eagle.core.step import Step, StepBuilder
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.speculate.step_trees import StepTrees


@dataclass(frozen=True)
class Rows:
    """One sequence's rows in a step: a chain and, if that reaches its last token, a tree."""

    sequence: Sequence
    first: int
    chain: int
    tree_size: int  # with its root, which is the chain's last row; 0 for no tree
    has_lookahead: bool = False  # pages for the draft's nodes

    @property
    def tree_rows(self) -> range:
        root = self.first + self.chain - 1
        return range(root, root + self.tree_size)

    @property
    def has_images(self) -> bool:
        if self.sequence.is_decoding:
            return False
        start = self.sequence.num_computed_tokens
        return bool(self.sequence.prompt.images_between(start, start + self.chain))


def build_step(batch: list[Rows], trees: StepTrees, spare_slot: int) -> Step:
    """On the host."""
    builder = StepBuilder()
    for rows in batch:
        sequence, start = rows.sequence, rows.sequence.num_computed_tokens
        table, prompt, end = sequence.table, sequence.prompt, start + rows.chain
        spans = [span for span in prompt.bidirectional if span.start < end and start < span.stop]
        tokens, adapter = sequence.tokens[start:end], rows.sequence.request.adapter
        builder.add_chain(table, prompt.rotary, start, tokens, spans, adapter)
        if rows.tree_size > 1:
            builder.add_nodes(table, prompt.rotary, end - 1, trees.layout(sequence), first=1)
    step = builder.build()
    # After a prefix hit, the first row runs again. Its slot is in a page that others read.
    if reruns := [rows.first for rows in batch if rows.sequence.next_page_is_shared]:
        step.slots[reruns] = spare_slot
    return step


def embed_with_images(decoder: Decoder, tokens: Tensor, batch: list[Rows]) -> Tensor:
    """The decoder's input for the tokens `[rows]` of a step."""
    embeddings = decoder.embed(tokens)
    with_images = [rows for rows in batch if rows.has_images]
    if with_images:
        embeddings = decoder.widen_for_images(embeddings)
    for rows in with_images:
        chain = embeddings[rows.first : rows.first + rows.chain]
        rows.sequence.prompt.overlay_images(chain, rows.sequence.num_computed_tokens)
    return embeddings

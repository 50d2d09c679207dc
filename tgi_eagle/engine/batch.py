"""The rows of one pass, sequence by sequence, and the step that describes them."""

from collections.abc import Sequence as Items
from dataclasses import dataclass

from torch import Tensor

from tgi_eagle.core.step import Step, StepBuilder
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.speculate.device_trees import DeviceTree, with_device_trees


@dataclass(frozen=True)
class Rows:
    """One sequence's rows in a step: a chain and, if that reaches its last token, a tree."""

    sequence: Sequence
    first: int
    chain: int
    tree: Tree | None  # its root is the chain's last row

    @property
    def tree_rows(self) -> range:
        root = self.first + self.chain - 1
        return range(root, root + (0 if self.tree is None else len(self.tree)))


def build_step(batch: Items[Rows], decoder: Decoder) -> tuple[Step, Tensor]:
    """The step, and its rows' embeddings."""
    builder = StepBuilder()
    for rows in batch:
        context, start = rows.sequence.context, rows.sequence.cached
        table, prompt, end = context.table, context.prompt, start + rows.chain
        spans = [span for span in prompt.bidirectional if span.start < end and start < span.stop]
        tokens, adapter = context.tokens[start:end], rows.sequence.request.adapter
        builder.add_chain(table, prompt.rotary, start, tokens, spans, adapter)
        if rows.tree is not None:
            builder.add_nodes(table, prompt.rotary, end - 1, rows.tree, first=1)
    step = builder.build(decoder.backend.upload)
    if unseen := [(r.tree_rows.start, r.tree) for r in batch if isinstance(r.tree, DeviceTree)]:
        step = with_device_trees(step, unseen, decoder.backend)

    embeddings = decoder.embed(step.tokens)
    for rows in batch:
        if not rows.sequence.decoding:
            chain = embeddings[rows.first : rows.first + rows.chain]
            rows.sequence.context.prompt.overlay_images(chain, rows.sequence.cached)
    return step, embeddings

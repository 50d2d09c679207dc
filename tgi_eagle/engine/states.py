"""Runs whole texts through the target in one pass, for their hidden states."""

from collections.abc import Sequence

import torch

from tgi_eagle.core.pages import PagePool, PageTable
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.engine.encoder_queue import encode_images
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.layers.decoder import DecoderOutput
from tgi_eagle.loading.target import Target


def allocate_page_tables(lengths: Sequence[int], page_size: int) -> tuple[list[PageTable], int]:
    """Page tables for sequences of these lengths, and the slots that a cache needs for them."""
    pool = PagePool(sum(-(-length // page_size) for length in lengths), page_size)
    tables = [PageTable(page_size) for _ in lengths]
    for table, length in zip(tables, lengths, strict=True):
        pool.grow(table, length)
    return tables, pool.capacity


@torch.no_grad()
def hidden_states(
    target: Target, texts: Sequence[Prompt], aux_layer_ids: Sequence[int]
) -> list[DecoderOutput]:
    """One for each text, with a row for each of its tokens."""
    lengths = [len(text.tokens) for text in texts]
    tables, slots = allocate_page_tables(lengths, target.backend.page_size)
    builder = StepBuilder()
    for text, table in zip(texts, tables, strict=True):
        builder.add_chain(table, text.rotary, 0, text.tokens, text.bidirectional)
    step = builder.build(target.backend.upload)
    embeddings = target.decoder.embed(step.tokens)
    if any(text.images for text in texts):
        embeddings = target.decoder.widen_for_images(embeddings)
    for text, rows in zip(texts, embeddings.split(lengths), strict=True):
        encode_images(target, text)
        text.overlay_images(rows, 0)
    with target.backend.stepping():
        output = target.decoder(
            embeddings, step, target.decoder.create_kv_cache(slots), aux_layer_ids
        )
    return list(map(DecoderOutput, output.hidden.split(lengths), output.aux.split(lengths)))

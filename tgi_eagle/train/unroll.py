"""Training-time test: runs the draft for several steps on its own outputs, as the server does.

At step k, the row that began at position i takes its own last output and the true token i + k + 1.
It attends to the step-0 keys up to i and to its own keys from steps 1 to k.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.backends.reference import split_heads
from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.drafts.eagle3 import Eagle3Network
from tgi_eagle.train.features import Features


@dataclass(frozen=True)
class Batch:
    """Samples end to end. Row i of a sample pairs its aux states at i with its token i + 1."""

    aux: Tensor  # [rows, boundaries * hidden_size]
    embeddings: Tensor  # [rows, hidden_size]
    rotary_positions: Tensor  # [3, rows]
    queries: Tensor  # [queries], the rows whose token is part of an answer
    final: Tensor  # [queries, hidden_size], the target's state after that token
    room: Tensor  # [queries], how many queries of the same sample follow
    row_counts: list[int]
    query_counts: list[int]


def collate(
    samples: Sequence[Features], config: DraftConfig, embed: Callable[[Tensor], Tensor]
) -> Batch:
    embeddings, positions, queries = [], [], []
    offset = 0
    for sample in samples:
        rows = len(sample.tokens) - 1
        embedded = embed(sample.tokens)
        if config.image_rows == "vision":
            embedded[sample.image_positions] = sample.image_embeddings.float()
        embeddings.append(embedded[1:])
        linear = torch.arange(rows).expand(3, -1)
        positions.append(sample.rotary_positions[:, :rows] if config.mrope_section else linear)
        queries.append(offset + torch.arange(sample.prompt_length - 1, rows))
        offset += rows
    return Batch(
        aux=torch.cat([sample.aux[:-1] for sample in samples]).float(),
        embeddings=torch.cat(embeddings),
        rotary_positions=torch.cat(positions, dim=1),
        queries=torch.cat(queries),
        final=torch.cat([sample.final for sample in samples]).float(),
        room=torch.cat([torch.arange(len(rows) - 1, -1, -1) for rows in queries]),
        row_counts=[len(rows) for rows in embeddings],
        query_counts=[len(rows) for rows in queries],
    )


class Prediction(NamedTuple):
    logits: Tensor  # [queries, draft vocab]
    labels: Tensor  # [queries], the row of `Batch.final` that each should match
    valid: Tensor  # [queries], False where the answer ended before this step


def unroll(network: Eagle3Network, batch: Batch, steps: int) -> Iterator[Prediction]:
    def project(rows: Tensor | slice, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = network.project(batch.embeddings[rows], hidden)
        rotation = network.rotary(batch.rotary_positions[:, rows])
        return split_heads(qkv, network.attention_spec, rotation)

    hidden = network.fuse(batch.aux)
    queries, keys, values = project(slice(None), hidden)
    hidden, queries = hidden[batch.queries], queries[batch.queries]
    own_keys = own_values = keys.new_empty(len(queries), 0, *keys.shape[1:])
    for step in range(steps):
        labels = torch.arange(len(queries)) + batch.room.clamp(max=step)
        if step:
            queries, new_keys, new_values = project(batch.queries[labels], hidden)
            own_keys = torch.cat([own_keys, new_keys[:, None]], dim=1)
            own_values = torch.cat([own_values, new_values[:, None]], dim=1)
        scaled = queries * network.attention_spec.scale
        by_sample = zip(
            *(tensor.split(batch.query_counts) for tensor in (scaled, own_keys, own_values)),
            *(tensor.split(batch.row_counts) for tensor in (keys, values)),
            strict=True,
        )
        hidden, logits = network.finish(hidden, torch.cat([_attend(*s) for s in by_sample]))
        yield Prediction(logits, labels, batch.room >= step)


def _attend(
    queries: Tensor,  # [queries, heads, head_dim], of one sample's last rows
    own_keys: Tensor,  # [queries, steps so far, kv_heads, head_dim]
    own_values: Tensor,
    keys: Tensor,  # [rows, kv_heads, head_dim]
    values: Tensor,
) -> Tensor:
    count, rows = len(queries), len(keys)
    grouped = queries.unflatten(1, (keys.shape[1], -1))  # [queries, kv_heads, group, head_dim]
    future = torch.full((count, rows), -torch.inf).triu(rows - count + 1)
    shared = torch.einsum("qhgd,khd->hgqk", grouped, keys) + future
    own = torch.einsum("qhgd,qshd->hgqs", grouped, own_keys)
    weights = torch.cat([shared, own], dim=-1).softmax(-1)
    shared, own = weights.split([rows, own_keys.shape[1]], dim=-1)
    attended = torch.einsum("hgqk,khd->qhgd", shared, values)
    return (attended + torch.einsum("hgqs,qshd->qhgd", own, own_values)).flatten(1)

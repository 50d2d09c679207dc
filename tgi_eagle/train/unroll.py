"""Training-time test: runs the draft for several steps on its own outputs, as the server does.

At step k, the row that began at position i takes its own last output and the true token i + k + 1.
It attends to the step-0 keys up to i and to its own keys from steps 1 to k.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.backends.base import AttentionSpec, Rotation
from tgi_eagle.backends.reference import split_heads
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork
from tgi_eagle.layers.rotary import Rotary
from tgi_eagle.train.features import Features


@dataclass(frozen=True)
class Answers:
    """The answer rows of some samples, end to end."""

    before: Tensor  # [queries, hidden_size], the target's final state that chose the row's token
    after: Tensor  # [queries, hidden_size], its state after that token
    room: Tensor  # [queries], how many rows of the same answer follow

    @classmethod
    def of(cls, samples: Sequence[Features], device: torch.device) -> "Answers":
        before = torch.cat([s.final[s.answer_positions - 1] for s in samples])
        after = torch.cat([s.final[s.answer_positions] for s in samples])
        runs = [_run_lengths(sample.answer_positions) for sample in samples]
        room = torch.cat([torch.arange(n - 1, -1, -1) for lengths in runs for n in lengths])
        return cls(before.to(device).float(), after.to(device).float(), room.to(device))

    def ahead(self, depth: int) -> Tensor:
        """For each query, the one `depth` places on, or the last of its answer."""
        return torch.arange(len(self.room), device=self.room.device) + self.room.clamp(max=depth)


def _run_lengths(positions: Tensor) -> list[int]:
    offsets = positions - torch.arange(len(positions))
    lengths: list[int] = offsets.unique_consecutive(return_counts=True)[1].tolist()
    return lengths


class Prediction(NamedTuple):
    depth: int  # the logits should match the target's at `Answers.ahead(depth)`
    logits: Tensor  # [queries, draft vocab]


class _Rows(NamedTuple):
    """Samples end to end. Row i of a sample pairs its states at i with its token i + 1."""

    states: Tensor  # [rows, aux layers * hidden_size]
    embeddings: Tensor  # [rows, hidden_size]
    rotary_positions: Tensor  # [3, rows]
    queries: Tensor  # [queries], the rows whose token is part of an answer


def _collate(samples: Sequence[Features], network: EagleNetwork, device: torch.device) -> _Rows:
    config, parts, offset = network.config, [], 0
    for sample in samples:
        states = (sample.final if config.reads_final_state else sample.aux).to(device).float()
        embeddings, images = network.embed(sample.tokens.to(device)), sample.image_positions
        if config.image_rows == "vision" and len(images):
            embeddings[images] = sample.image_embeddings[:, : config.hidden_size].to(embeddings)
        elif config.image_rows == "blank":
            states = states.index_fill(0, images.to(device), 0)
        queries = offset + sample.answer_positions - 1
        parts.append((states[:-1], embeddings[1:], _positions(sample, config).T, queries))
        offset += len(states) - 1
    states, embeddings, positions, queries = (
        torch.cat(p).to(device) for p in zip(*parts, strict=True)
    )
    return _Rows(states, embeddings, positions.T, queries)


def _positions(sample: Features, config: EagleConfig) -> Tensor:
    if not config.mrope_section:
        return torch.arange(len(sample.tokens) - 1).expand(3, -1)
    positions = sample.rotary_positions
    return positions[:, 1:] if config.mrope_shifted else positions[:, :-1]


def unroll(
    network: EagleNetwork,
    rotary: Rotary,
    samples: Sequence[Features],
    answers: Answers,
    steps: int,
    takes_true_state: Callable[[int], Tensor] | None = None,
) -> Iterator[Prediction]:
    """`takes_true_state(step)` marks the queries that get the target's state, not their own."""
    config, rows = network.config, _collate(samples, network, answers.room.device)
    attention = _UnrolledAttention(samples, rows.queries, network.attention_specs)
    combined = network.combine_hidden_states(rows.states)
    attention.rotation = rotary(rows.rotary_positions)
    output = network(rows.embeddings, combined, attention.first_step, rows.queries)
    for step in range(steps):
        if step:
            now, state = rows.queries[answers.ahead(step)], output.state
            if takes_true_state is not None:
                state = torch.where(takes_true_state(step)[:, None], combined[now], state)
            attention.rotation = rotary(rows.rotary_positions[:, now])
            output = network(rows.embeddings[now], state, attention.later_step)
        yield Prediction(step, output.logits)
        if step + 1 == min(config.passes_before_heads, steps):
            for head in range(config.parallel_heads):
                yield Prediction(step + 1 + head, network.guess_ahead(output.state, head))


class _UnrolledAttention:
    rotation: Rotation  # of the rows in the pass under way

    def __init__(
        self, samples: Sequence[Features], queries: Tensor, specs: list[AttentionSpec]
    ) -> None:
        self._specs = specs
        self._queries = queries
        self._row_counts = [len(sample.tokens) - 1 for sample in samples]
        self._origins = [(s.answer_positions - 1).to(queries.device) for s in samples]
        self._shared: list[Tensor] = []  # by layer, [rows, 2, kv_heads, head_dim]
        self._own: list[Tensor] = []  # by layer, [queries, steps so far, 2, kv_heads, head_dim]

    def first_step(self, layer: int, qkv: Tensor) -> Tensor:
        queries, *entry = split_heads(qkv, self._specs[layer], self.rotation)
        self._shared.append(torch.stack(entry, dim=1))
        none = self._shared[layer].new_empty(len(queries), 0, *self._shared[layer].shape[1:])
        self._own.append(none[self._queries])
        if layer == len(self._specs) - 1:
            return self._attend(layer, queries[self._queries], self._origins, self._own[layer])
        every = [torch.arange(count, device=qkv.device) for count in self._row_counts]
        return self._attend(layer, queries, every, none)

    def later_step(self, layer: int, qkv: Tensor) -> Tensor:
        queries, *entry = split_heads(qkv, self._specs[layer], self.rotation)
        self._own[layer] = torch.cat([self._own[layer], torch.stack(entry, dim=1)[:, None]], dim=1)
        return self._attend(layer, queries, self._origins, self._own[layer])

    def _attend(self, layer: int, queries: Tensor, origins: list[Tensor], own: Tensor) -> Tensor:
        spec, counts = self._specs[layer], [len(rows) for rows in origins]
        by_sample = zip(
            (queries * spec.scale).split(counts),
            origins,
            own.split(counts),
            self._shared[layer].split(self._row_counts),
            strict=True,
        )
        attended = [
            _attend_sample(sample_queries, sample_origins, sample_own, shared, spec.window)
            for sample_queries, sample_origins, sample_own, shared in by_sample
        ]
        return torch.cat(attended)


def _attend_sample(
    queries: Tensor,  # [queries, heads, head_dim]
    origins: Tensor,  # [queries], the row at which each began
    own: Tensor,  # [queries, steps so far, 2, kv_heads, head_dim]
    shared: Tensor,  # [rows, 2, kv_heads, head_dim]
    window: int | None,
) -> Tensor:
    behind = origins[:, None] - torch.arange(len(shared), device=origins.device)
    masked = behind < 0
    if window is not None:
        masked |= behind + own.shape[1] >= window
        own = own[:, -window:]
    keys, values = shared.permute(1, 2, 0, 3)  # each [kv_heads, rows, head_dim]
    # [kv_heads, group, queries, head_dim]
    grouped = queries.unflatten(1, (len(keys), -1)).permute(1, 2, 0, 3).contiguous()
    scores = (grouped.flatten(1, 2) @ keys.mT).unflatten(1, grouped.shape[1:3])
    # Added, since a mask that is filled in costs a pass backwards too.
    scores = scores + torch.where(masked, -torch.inf, 0.0)
    own_entries = [entry.permute(1, 2, 0, 3)[:, :, None].unbind() for entry in own.unbind(1)]
    own_scores = [(grouped * key).sum(-1, keepdim=True) for key, _ in own_entries]
    if own_scores:
        scores = torch.cat([scores, *own_scores], dim=-1)
    weights, *own_weights = scores.softmax(-1).split([len(shared)] + [1] * len(own_scores), dim=-1)
    attended: Tensor = (weights.flatten(1, 2) @ values).unflatten(1, grouped.shape[1:3])
    for weight, (_, value) in zip(own_weights, own_entries, strict=True):
        attended = attended + weight * value
    return attended.permute(2, 0, 1, 3).flatten(1)

"""Training-time test: runs the draft for several steps on its own outputs, as the server does.

At step k, the row that began at position i takes its own last output and the true token i + k + 1.
It attends to the step-0 keys up to i and to its own keys from steps 1 to k. P-EAGLE's rows
attend alike, but take a mask in place of both inputs.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from tgi_eagle.backends.base import Rotation
from tgi_eagle.backends.reference import split_heads
from tgi_eagle.drafts.kinds.base import Prediction
from tgi_eagle.drafts.kinds.eagle.network import EagleNetwork
from tgi_eagle.train.answers import Answers
from tgi_eagle.train.features import Features


def unroll(
    answers: Answers,
    network: EagleNetwork,
    steps: int,
    takes_true_state: Callable[[int], Tensor] | None = None,
) -> Iterator[Prediction]:
    """`takes_true_state(step)` marks the queries that get the target's state, not their own."""
    config, passes = network.config, _Passes(answers, network)
    state, normed = passes.first()
    for step in range(steps):
        if step:
            now = answers.ahead(step)
            if takes_true_state is not None:
                state = torch.where(takes_true_state(step)[:, None], passes.states(now), state)
            state, normed = passes.later(step, passes.embeddings(now), state)
        yield Prediction(step, normed, network.logits)
        if step + 1 == min(config.passes_before_heads, steps):
            for head in range(config.parallel_heads):
                yield Prediction(step + 1 + head, state, partial(network.guess_ahead, head=head))


def run_masks(
    answers: Answers, network: EagleNetwork, size: int, mask_token_id: int, mask_aux: Tensor
) -> Iterator[Prediction]:
    """`mask_aux` is `[1, aux layers * hidden_size]`."""
    passes, queries = _Passes(answers, network), len(answers.rows)
    yield Prediction(0, passes.first()[1], network.logits)
    embeddings = network.embed(torch.full((queries,), mask_token_id, device=answers.device))
    state = network.combine_hidden_states(mask_aux).expand(queries, -1)
    for step in range(1, size):
        yield Prediction(step, passes.later(step, embeddings, state)[1], network.logits)


class _Passes:
    """The network's passes over this rank's rows: first all of them, and then the queries."""

    def __init__(self, answers: Answers, network: EagleNetwork) -> None:
        self._answers, self._network, self._config = answers, network, network.config
        self._rotary = network.config.rotary()
        self._attention = _UnrolledAttention(answers, network)

    def first(self) -> tuple[Tensor, Tensor]:
        own, attention = self._answers.split.own, self._attention
        attention.rotation = self._rotation(own)
        embeddings, states = self.embeddings(own), self.states(own)
        return self._network(embeddings, states, attention.first_step, attention.queries)

    def later(self, step: int, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        self._attention.rotation = self._rotation(self._answers.ahead(step))
        return self._network(embeddings, states, self._attention.later_step)

    def states(self, rows: Tensor) -> Tensor:
        """The target's, combined."""

        def of(sample: Features) -> Tensor:
            states = sample.final if self._config.reads_final_state else sample.aux
            is_blanked = self._config.image_rows == "blank"
            return states.index_fill(0, sample.image_positions, 0) if is_blanked else states

        return self._network.combine_hidden_states(self._answers.take(rows, of).float())

    def embeddings(self, rows: Tensor) -> Tensor:
        answers, config = self._answers, self._config
        embeddings = self._network.embed(answers.take(rows, lambda sample: sample.tokens[1:]))
        if config.image_rows != "vision":
            return embeddings
        counts = [len(own) for own in answers.by_sample(rows)]
        parts = zip(answers.samples, answers.by_sample(rows), embeddings.split(counts), strict=True)
        for sample, own, part in parts:
            is_image = torch.isin(own + 1, sample.image_positions)
            if is_image.any():
                numbers = torch.searchsorted(sample.image_positions, own[is_image] + 1)
                images = sample.image_embeddings[numbers, : config.hidden_size]
                part[is_image.to(part.device)] = images.to(part)
        return embeddings

    def _rotation(self, rows: Tensor) -> Rotation:
        def positions(sample: Features) -> Tensor:
            if not self._config.mrope_section:
                return torch.arange(len(sample.tokens))[:, None].expand(-1, 3)
            return sample.rotary_positions.T[int(self._config.mrope_shifted) :]

        return self._rotary(self._answers.take(rows, positions).T)


class _UnrolledAttention:
    rotation: Rotation  # of the rows in the pass under way

    def __init__(self, answers: Answers, network: EagleNetwork) -> None:
        device, own = answers.device, answers.split.own
        self.queries = torch.searchsorted(own, answers.rows).to(device)  # among this rank's rows
        self._specs = network.attention_specs
        self._split, self._row_counts = answers.split, answers.row_counts
        self._origins = [rows.to(device) for rows in answers.by_sample(answers.rows)]
        self._every = [rows.to(device) for rows in answers.by_sample(own)]
        self._shared: list[Tensor] = []  # by layer, [rows, 2, kv_heads, head_dim]
        self._own: list[Tensor] = []  # by layer, [queries, steps so far, 2, kv_heads, head_dim]

    def first_step(self, layer: int, qkv: Tensor) -> Tensor:
        queries, *entry = split_heads(qkv, self._specs[layer], self.rotation)
        self._shared.append(self._split.gather(torch.stack(entry, dim=1)))
        none = self._shared[layer].new_empty(len(queries), 0, *self._shared[layer].shape[1:])
        self._own.append(none[self.queries])
        if layer == len(self._specs) - 1:
            return self._attend(layer, queries[self.queries], self._origins, self._own[layer])
        return self._attend(layer, queries, self._every, none)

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

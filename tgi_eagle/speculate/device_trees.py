"""Grows trees in tensors of fixed shapes, which the host does not see until they are verified."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Backend
from tgi_eagle.core.noise import gumbel_noise_by_row, seed_key
from tgi_eagle.core.step import Step
from tgi_eagle.core.tree import ROOT, Tree
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.drafter import DraftOutput, SequenceData
from tgi_eagle.speculate.tree_search import max_expanded

_HOPELESS = -1e4


class DeviceTree(Tree):
    """Until it is resolved, the host knows only its size, and takes it for a fan."""

    def __init__(self, root_token: int, nodes: Tensor, scores: Tensor) -> None:
        super().__init__(root_token)
        self.nodes = nodes  # [nodes, 2 + levels]: a token, its depth, and its path padded with 0
        self.scores = scores  # [nodes], log-probabilities
        for _ in range(len(nodes)):
            self.add(ROOT, 0)

    def resolve(self, nodes: Sequence[Sequence[float]], scores: Sequence[float]) -> None:
        """Takes what has been read back of its two tensors."""
        Tree.__init__(self, self.tokens[ROOT])
        for (token, depth, *path), score in zip(nodes, scores, strict=True):
            self.add(int([ROOT, *path][int(depth) - 1]), int(token), math.exp(score))

    @property
    def has_failed(self) -> bool:
        return self.path_probs[1] == 0


def with_device_trees(
    step: Step, trees: Sequence[tuple[int, DeviceTree]], backend: Backend
) -> Step:
    """Turns a step's fans into the trees that they stand for. Each comes with its root's row."""
    rows = backend.indices([root + node for root, tree in trees for node in range(1, len(tree))])
    roots = backend.indices([root for root, tree in trees for _ in range(1, len(tree))])
    nodes = torch.cat([tree.nodes for _, tree in trees])
    tokens, deeper, paths = nodes[:, 0], nodes[:, 1] - 1, nodes[:, 2:]
    width = max(tuning.MAX_DEVICE_LEVELS, step.branch_slots.shape[1])
    branches = _widened(step.slots[roots[:, None] + paths], width)
    return replace(
        step,
        tokens=step.tokens.index_copy(0, rows, tokens),
        logical_positions=step.logical_positions.index_add(0, rows, deeper),
        rotary_positions=step.rotary_positions.index_add(1, rows, deeper.expand(3, -1)),
        branch_slots=_widened(step.branch_slots, width).index_copy(0, rows, branches),
    )


def grow_on_device(
    sequences: Sequence[SequenceData],
    nodes: int,
    roots: DraftOutput,
    token_ids: Tensor,
    backend: Backend,
    build_step: Callable[[Tree, int], Step],
    run: Callable[[Step, Tensor], DraftOutput],
) -> list[DeviceTree]:
    """As `TreeSearch`, but every level expands the same number of nodes.

    `describe` makes the step for a tree's nodes from some node on, under each sequence. `run` takes
    such a step and the states of its rows' parents.
    """
    batch, children = len(sequences), min(nodes, tuning.MAX_CHILDREN, len(token_ids))
    width = min(max(nodes // 2, 1), tuning.MAX_EXPANDED, children)
    levels = min(1 + max_expanded(nodes) // width, 2 + nodes // 2, nodes, tuning.MAX_DEVICE_LEVELS)
    rank = _Ranking(sequences, token_ids, children, backend)
    sequence = torch.arange(batch, device=backend.device)[:, None]

    # Of the frontier, [batch, frontier, ...]. A path lists candidates by their number.
    guess, scores = roots, torch.zeros(batch, 1, device=backend.device)
    paths = slots = sequence.new_zeros(batch, 1, 0)
    shape, candidates, count = Tree(0), [], 0  # `shape` has the expanded nodes' depths
    for depth in range(1, levels + 1):
        logprobs, tokens = rank(guess.logits, depth)
        scores = (scores.repeat_interleave(children, 1) + logprobs).clamp(min=_HOPELESS)
        numbers = torch.arange(count, count := count + tokens.shape[1], device=backend.device)
        paths = torch.cat(
            [paths.repeat_interleave(children, 1), numbers.expand(batch, -1)[..., None]], 2
        )
        candidates.append(
            (
                scores,
                tokens,
                torch.full_like(tokens, depth),
                _widened(paths, tuning.MAX_DEVICE_LEVELS, -1),
            )
        )
        if depth == levels:
            break
        scores, best = scores.topk(width)
        paths, parents, first = paths[sequence, best], best // children, len(shape)
        for lane in range(width):
            shape.add(first - width + lane if depth > 1 else ROOT, 0)
        step = build_step(shape, first)
        slots = torch.cat([slots[sequence, parents], step.slots.view(batch, width, 1)], 2)
        step = replace(
            step, tokens=tokens[sequence, best].flatten(), branch_slots=slots.flatten(0, 1)
        )
        guess = run(step, guess.state.unflatten(0, (batch, -1))[sequence, parents].flatten(0, 1))

    scores, tokens, depths, paths = (torch.cat(parts, 1) for parts in zip(*candidates, strict=True))
    # The sort is stable, so a child never overtakes its parent.
    order = scores.argsort(dim=1, descending=True, stable=True)
    node_of = functional.pad(order.argsort(dim=1) + 1, (0, 1))  # the last serves the padding
    kept = (sequence, order[:, :nodes])
    table = torch.cat(
        [
            tokens[kept][..., None],
            depths[kept][..., None],
            node_of[sequence[..., None], paths[kept]],
        ],
        2,
    )
    return [
        DeviceTree(c.tokens[-1], *own)
        for c, *own in zip(sequences, table, scores[kept], strict=True)
    ]


class _Ranking:
    """The likeliest children of each frontier node, under the noise that the target will use."""

    def __init__(
        self, sequences: Sequence[SequenceData], token_ids: Tensor, children: int, backend: Backend
    ) -> None:
        self._token_ids, self._children, self._batch = token_ids, children, len(sequences)
        self._has_noise = any(sequence.noise for sequence in sequences)
        if self._has_noise:
            self._keys = backend.indices(
                [seed_key(c.noise.seed) if c.noise else 0 for c in sequences]
            )
            self._lengths = backend.indices([len(sequence.tokens) for sequence in sequences])
            heat = [c.noise.temperature if c.noise else 0.0 for c in sequences]
            self._heat = backend.upload(torch.tensor(heat))[:, None, None]

    def __call__(self, logits: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """`[batch * frontier, draft vocab]` to scores and tokens `[batch, candidates]`."""
        scores = logits.float().unflatten(0, (self._batch, -1))
        if self._has_noise:
            noise = gumbel_noise_by_row(self._keys, self._lengths + depth - 1, self._token_ids)
            noisy = (scores - scores.amax(2, keepdim=True)) / self._heat + noise[:, None]
            scores = torch.where(self._heat > 0, noisy, scores)
        logprobs = (scores * tuning.SHARPNESS).log_softmax(2).nan_to_num(_HOPELESS).clamp(max=0)
        values, indices = logprobs.topk(self._children)
        return values.flatten(1), self._token_ids[indices].flatten(1)


def _widened(tensor: Tensor, width: int, value: int = 0) -> Tensor:
    return functional.pad(tensor, (0, width - tensor.shape[-1]), value=value)

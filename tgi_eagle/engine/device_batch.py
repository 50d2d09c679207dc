"""A step's inputs as arrays for one upload. The rows below each root are left to the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tgi_eagle.backends.cuda.kernels.trees import TREE_LANES, TreePlan
from tgi_eagle.core.step import Chain, page_lists
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.batch import Rows, build_step
from tgi_eagle.engine.device_sampler import sampling_inputs
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.step_trees import StepTrees, UnreadTree

Array = NDArray[Any]

STEP_FIELDS = (
    "tokens",
    "rotary_positions",
    "logical_positions",
    "slots",
    "owners",
    "prefix_ends",
    "adapters",
)
_UNCALIBRATED = [1.0] * tuning.CALIBRATION_BINS
_NO_DRAFT = UnreadTree(first=0, drafted=0, nodes=0)


class StepShape(NamedTuple):
    """What the host must know of a step to launch it, and so what a graph is captured for."""

    rows: int
    sequences: int
    pages: int  # the width of the page table
    depth: int  # of the deepest tree that there can be
    chains: tuple[Chain, ...] = ()

    @classmethod
    def exact(cls, batch: Sequence[Rows]) -> "StepShape":
        last = batch[-1]
        return cls(
            rows=last.first + last.chain + max(last.tree_size - 1, 0),
            sequences=len(batch),
            pages=max(len(rows.sequence.table.pages) for rows in batch),
            depth=max(max(rows.tree_size for rows in batch) - 1, 0),
        )


def decoding_arrays(
    batch: Sequence[Rows], shape: StepShape, page_size: int, spare_slot: int
) -> dict[str, Array]:
    """For sequences that each run only a tree, padded to `shape`. No Python runs for a row."""
    # One more sequence owns the padding.
    table = np.zeros((5, shape.sequences + 1), np.int64)
    for index, (sequence, size) in enumerate((rows.sequence, rows.tree_size) for rows in batch):
        root = sequence.num_computed_tokens
        rotary = sequence.prompt.rotary(root)[0]  # after a prompt, the three axes are equal
        table[:, index] = size, sequence.tokens[-1], root, rotary, sequence.request.adapter
    sizes, tokens, roots, rotary_positions, adapters = table
    used = int(sizes.sum())
    sizes[-1], roots[-1] = shape.rows - used, -1
    owners = np.repeat(np.arange(len(sizes)), sizes)
    positions = roots[owners]

    starts, pages = page_lists([rows.sequence.table for rows in batch], len(sizes))
    real = owners[:used]
    entries = positions[:used] + np.arange(used) - (np.cumsum(sizes) - sizes)[real]
    slots = np.full(shape.rows, spare_slot)
    slots[:used] = pages[starts[real] + entries // page_size] * page_size + entries % page_size
    node_owners = owners.copy()
    node_owners[used:] = -1
    return {
        "tokens": tokens[owners],
        "rotary_positions": np.tile(rotary_positions[owners], (3, 1)),
        "logical_positions": positions,
        "slots": slots,
        "owners": owners,
        "prefix_ends": positions + 1,
        "adapters": adapters,
        "node_owners": node_owners,
        "page_starts": starts,
        "heap": pages,
    }


def prompt_arrays(
    batch: list[Rows], trees: StepTrees, spare_slot: int
) -> tuple[dict[str, Array], tuple[Chain, ...]]:
    """For any step, unpadded. Only the trees' rows get logits."""
    step = build_step(batch, trees, spare_slot)
    sequences, width = step.page_table.shape
    tensors = step.tensors
    arrays = {name: tensors[name].numpy() for name in STEP_FIELDS} | {
        "logit_rows": np.array([row for rows in batch for row in rows.tree_rows], np.int64),
        "node_owners": np.repeat(np.arange(sequences), [rows.tree_size for rows in batch]),
        "page_starts": np.arange(sequences) * width,
        "heap": step.page_table.numpy().ravel(),
    }
    return arrays, step.chains


def with_trees_and_sampling(
    arrays: dict[str, Array], batch: Sequence[Rows], trees: StepTrees, sequences: int
) -> dict[str, Array]:
    """Adds each sequence's `TreePlan` and sampling settings, and their data to the heap."""
    heap = [arrays.pop("heap")]
    words, first_node = len(heap[0]), 0
    plans = np.zeros((sequences, len(TreePlan._fields)), np.int64)
    for index, rows in enumerate(batch):
        if rows.tree_size > 1:
            unread = trees.unread.get(rows.sequence, _NO_DRAFT)
            given = unread.chain or trees.on_host.get(rows.sequence)
            count = 0 if given is None else min(len(given), TREE_LANES - unread.drafted) - 1
            plans[index] = TreePlan(
                root_row=rows.tree_rows.start,
                first_node=first_node,
                nodes=rows.tree_size - 1,
                first_drafted=unread.first,
                drafted=unread.drafted,
                first_word=words,
                given=count,
            )
            heap.append(tree_words(given, count, unread.calibration or _UNCALIBRATED))
            words += len(heap[-1])
        first_node += rows.tree_size
    own, history = sampling_inputs([rows.sequence for rows in batch], words)
    settings = np.zeros((sequences, own.shape[1]), np.int64)
    settings[: len(own)] = own
    return arrays | {"plans": plans, "settings": settings, "heap": np.concatenate([*heap, history])}


def tree_words(tree: Tree | None, nodes: int, calibration: Sequence[float]) -> Array:
    """As `TreePlan.first_word` describes them."""
    if tree is None:
        return np.array(calibration).view(np.int64)
    parents, logprobs = tree.parents[1 : 1 + nodes], np.array(tree.logprobs)
    probs = np.exp(logprobs[1 : 1 + nodes] - logprobs[parents])
    floats = np.concatenate([probs, calibration]).view(np.int64)
    return np.concatenate([np.array(tree.tokens[1 : 1 + nodes] + parents, np.int64), floats])
